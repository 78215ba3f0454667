"""What runs inside the job of `infer`, in the Python of computeai."""
