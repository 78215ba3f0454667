"""Tell the user why a job's model was not exported, with a loader to fill in."""

from computeai_hpc.storage.versions.exported import ModelExport

_BODIES = {
    "pytorch": [
        "model = {kind}(...)  # Fill in its arguments.",
        'saved = torch.load(path, map_location="cpu", weights_only=False)',
        "model.load_state_dict(saved)  # Or the entry that has the weights, as the tensors below show.",
        "return model",
    ],
    "keras": [
        "model = {kind}(...)  # Fill in its arguments, and build it.",
        "model.load_weights(path)",
        "return model",
    ],
}


def write(export: ModelExport, reference: str) -> str:
    """Return a loader for the class that the probe saw, and the command that gives it to the model."""
    module, _, kind = (export.model or "__main__.YourModel").rpartition(".")
    if module == "__main__" or "<locals>" in module:
        imports = [f"from your_script import {kind}  # Importing it must not start the training."]
    else:
        imports = [f"from {module} import {kind}"]
    if export.library == "pytorch":
        imports.insert(0, "import torch")
    body = [f"    {line.format(kind=kind)}" for line in _BODIES[export.library]]
    inputs = [f"--input-tensor {tensor}" for tensor in export.inputs] or ["--input-tensor x:float32:-1,SIZE"]
    command = f"computeai models set {reference} --loader loader:load {' '.join(inputs)}"
    lines = ["# loader.py", *imports, "def load(path):", *body, f"# {command} --output-tensor y:float32:-1,SIZE"]
    return "\n".join(lines)
