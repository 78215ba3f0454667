"""What each kind of job does inside its allocation. base.py has the interface, and factory.py chooses."""
