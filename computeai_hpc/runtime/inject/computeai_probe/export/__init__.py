"""Export the trained model when the script ends, so that its checkpoints can be served without its code.

An export holds the model's computation and no weights. A layout says where a save has put each weight.
runtime/registration/exports.py joins the two for whichever checkpoint is catalogued.
"""
