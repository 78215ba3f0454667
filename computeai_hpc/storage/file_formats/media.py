"""Which files of a folder are pictures or sounds, for a model whose input is called `image` or `audio`."""

# Some of these cannot be decoded. Such a file is then reported as bad, and is not left out without a word.
MEDIA_SUFFIXES = {
    "image": (
        ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic",
    ),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".au"),
}  # fmt: skip
