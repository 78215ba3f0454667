"""What the probe saw a task do. The probe itself is in inject/computeai_probe/."""
