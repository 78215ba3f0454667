# Apptainer reads this after the image's own variables, which may have replaced the PYTHONPATH that leads to the probe.
# If the image sets none, it is unset here, and Apptainer puts ours back afterwards.
if [ -n "${PYTHONPATH:-}" ]; then
    export PYTHONPATH="$COMPUTEAI_INJECTED:$PYTHONPATH"
fi
