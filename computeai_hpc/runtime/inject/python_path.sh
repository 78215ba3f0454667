# Apptainer reads this after the image's own variables, which may have replaced the PYTHONPATH that leads to the probe.
case ":$PYTHONPATH:" in
*":$COMPUTEAI_INJECTED:"*) ;;
*) export PYTHONPATH="$COMPUTEAI_INJECTED${PYTHONPATH:+:$PYTHONPATH}" ;;
esac
