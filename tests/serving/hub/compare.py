"""Runs in the heavy Python. `make FOLDER` saves small models, and `answer FILE` asks our runners and the libraries."""

import io
import json
import sys
from pathlib import Path

import numpy
import soundfile
import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sklearn.datasets import load_sample_images

SPEECH, RATE = soundfile.read(Path(__file__).with_name("speech.ogg"), dtype="float32")
PICTURES = [Image.fromarray(pixels) for pixels in load_sample_images().images]
PICTURES.append(PICTURES[0].crop((0, 0, 90, 300)))
TEXTS = [
    "what a great film",
    "dull",
    "I walked out after ten minutes, and wish that I had left sooner. " * 4,
    "naïve 猫",
    "a cat [SEP] an animal",
]
SOUNDS = [SPEECH, SPEECH[: RATE * 2], SPEECH[RATE:]]
LONG_SPEECH = numpy.tile(SPEECH, 9)
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def make(folder, text_model, speech_model):
    """Save models with random weights, for the heads that no small public model has."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model)
    heads = {"multi-label": ("multi_label_classification", 7), "regression": ("regression", 1)}
    for name, (problem, count) in heads.items():
        config = transformers.BertConfig(**SMALL, num_labels=count, problem_type=problem, initializer_range=0.5)
        save(folder / name, transformers.BertForSequenceClassification(config), tokenizer)
    config = transformers.ConvBertConfig(**SMALL, embedding_size=32, initializer_range=0.5, conv_kernel_size=9)
    save(folder / "convbert", transformers.ConvBertForSequenceClassification(config), tokenizer)
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, initializer_range=0.5)
    save(folder / "no-padding", transformers.GPT2ForSequenceClassification(config), tokenizer)
    layers = {f"{side}_layers": 1 for side in ("encoder", "decoder")}
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.sep_token_id}
    config = transformers.BartConfig(d_model=32, init_std=0.5, **layers, **ids)
    save(folder / "bart", transformers.BartForSequenceClassification(config), tokenizer)
    save(folder / "bare-encoder", transformers.BertModel(transformers.BertConfig(**SMALL)), tokenizer)
    config = transformers.Wav2Vec2Config(**SMALL, conv_dim=[16] * 7, num_labels=6, initializer_range=0.3)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(speech_model)
    save(folder / "sound-classes", transformers.Wav2Vec2ForSequenceClassification(config), extractor)
    model = transformers.ViTModel(transformers.ViTConfig(**SMALL), add_pooling_layer=False)
    save(folder / "no-pooler", model, transformers.ViTImageProcessor())
    for name, labels in (("timm-labels", ["cat", "dog", "fish"]), ("timm-features", [])):
        model = timm.create_model("test_resnet", num_classes=len(labels), zero_init_last=False)
        config = {"label_names": labels} if labels else {}
        timm.models._hub.save_for_hf(model, folder / name, model_config=config, safe_serialization=True)
    wrapped = transformers.AutoModelForImageClassification.from_pretrained(folder / "timm-labels")
    save(folder / "timm-wrapped", wrapped)


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)


def as_png(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def as_wav(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, format="WAV", subtype="FLOAT")
    return file.getvalue()


def from_pipeline(task, path, rows, count):
    pipeline = transformers.pipeline(task, path)
    answers = [pipeline(row, top_k=count) for row in rows]
    return {f"{field}s": [[one[field] for one in answer] for answer in answers] for field in ("label", "score")}


def from_timm(path, count):
    model = timm.create_model(f"local-dir:{path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model), is_training=False)
    output = torch.cat([model(transform(picture)[None]) for picture in PICTURES])
    if not model.num_classes:
        return {"embedding": output.tolist()}
    scores, classes = output.softmax(1).topk(count)
    names = model.pretrained_cfg.get("label_names") or timm.data.ImageNetInfo().label_descriptions()
    return {"labels": [[names[index] for index in row] for row in classes], "scores": scores.tolist()}


def embed_pictures(path):
    pipeline = transformers.pipeline("image-feature-extraction", path)
    if Path(path).name == "no-pooler":
        return [pipeline(picture)[0][0] for picture in PICTURES]
    return [pipeline(picture, pool=True)[0] for picture in PICTURES]


def transcribe(path):
    pipeline = transformers.pipeline("automatic-speech-recognition", path)
    options = {"generate_kwargs": {"num_beams": 1}} if "whisper" in path else {}
    return [pipeline(sound, **options)["text"].strip() for sound in SOUNDS]


def ask_library(case):
    path = case["path"]
    count = case["outputs"][0]["shape"][-1]
    if case["library"] == "timm":
        return from_timm(path, count)
    match case["task"].replace("regression", "classification"):
        case "image classification":
            return from_pipeline("image-classification", path, PICTURES, count)
        case "text classification":
            return from_pipeline("text-classification", path, TEXTS, count)
        case "audio classification":
            return from_pipeline("audio-classification", path, SOUNDS, count)
        case "image embedding":
            return {"embedding": embed_pictures(path)}
        case "text embedding":
            return {"embedding": SentenceTransformer(path).encode(TEXTS, batch_size=1).tolist()}
        case "scoring of text pairs":
            pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
            return {"scores": CrossEncoder(path).predict(pairs, batch_size=1)[:, None].tolist()}
    return {"transcript": transcribe(path)}


def ask_runner(case):
    """Return the answers to one batch of all the rows, and to a sound or a text that is longer than the model's own."""
    from computeai_outputs import convert_outputs
    from computeai_runners import load
    from computeai_stages import BadInputError

    settings = case | {"format": "huggingface", "loader": None, "may_batch": False, "threads": 1, "device": 0}
    run = load(settings)

    def ask(**rows):
        given = {tensor["name"]: numpy.array(rows[tensor["name"]], object) for tensor in case["inputs"]}
        arrays = convert_outputs(run(given), settings)
        plain = [numpy.vectorize(bytes.decode, [object])(one) if one.dtype == object else one for one in arrays]
        return {tensor["name"]: array.tolist() for tensor, array in zip(case["outputs"], plain, strict=True)}

    texts = [text.encode() for text in TEXTS]
    images = list(map(as_png, PICTURES))
    batch = ask(image=images, audio=list(map(as_wav, SOUNDS)), text=texts, text_pair=texts[::-1])
    try:
        long = ask(image=images[:1], audio=[as_wav(LONG_SPEECH)], text=[b"good " * 3000], text_pair=[b"a"])
    except BadInputError as error:
        long = str(error)
    try:
        uneven = ask(text=texts, text_pair=texts[:1]) if len(case["inputs"]) > 1 else None
    except BadInputError as error:
        uneven = str(error)
    return {"batch": batch, "long": long, "uneven": uneven}


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(Path(sys.argv[2]), *sys.argv[3:])
    else:
        file = Path(sys.argv[2])
        cases = json.loads(file.read_text())
        file.write_text(
            json.dumps({name: ask_runner(one) | {"library": ask_library(one)} for name, one in cases.items()})
        )
