"""`codsworth export`: a checkpoint as a folder to share, or as a file for llama.cpp."""

from pathlib import Path

from codsworth.config.validation import format_size
from codsworth.errors import UserError
from codsworth.tools.export.folder import write_folder
from codsworth.tools.export.gguf_file import write_gguf
from codsworth.tools.export.output import appearing_whole, check_unused
from codsworth.tools.export.source import Source

OTHER_FORMATS = (".onnx", ".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".ggml", ".zip", ".tar", ".gz")


def export(checkpoint: Path, output: Path, dtype: str) -> None:
    if output.suffix.lower() in OTHER_FORMATS:
        raise UserError(f"export writes no {output.suffix} file. Name a .gguf file, or a folder for transformers.")
    check_unused(output)
    source = Source.open(checkpoint)
    write = write_gguf if output.suffix.lower() == ".gguf" else write_folder
    with appearing_whole(output) as made:
        write(source, made, dtype)
    size = sum(file.stat().st_size for file in [output, *output.glob("*")] if file.is_file())
    print(f"Wrote {output} ({format_size(size)}, {dtype}) from {source.path}.")
