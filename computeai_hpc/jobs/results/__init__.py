"""What jobs have left: their outputs, their curves, and how two jobs differ."""
