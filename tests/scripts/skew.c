/* Preloaded, it moves the time of day by $SKEW seconds. libfaketime would also break Python's sleep. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int status = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME && getenv("SKEW")) now->tv_sec += atol(getenv("SKEW"));
    return status;
}
