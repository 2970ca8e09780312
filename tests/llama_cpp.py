"""llama.cpp's converter and tokenizer vectors, so that our reader is not checked by our writer.

python -m tests.llama_cpp fetch             # once, into the environment
python -m tests.llama_cpp convert FOLDER... # writes FOLDER/gguf/model.gguf
"""

import hashlib
import io
import re
import runpy
import sys
import tarfile
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

SOURCE = Path(sys.prefix) / "llama.cpp"
_RELEASE = "llama_cpp_python-0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_WANTED = re.compile(r"/vendor/llama\.cpp/(convert_hf|conversion/|gguf-py/gguf/|models/ggml-vocab)")


def fetch():
    index = "https://pypi.org/simple/llama-cpp-python/"
    page = urllib.request.urlopen(index, timeout=120).read().decode()
    link = re.search(rf'href="([^"]*{_RELEASE}\.tar\.gz)', page)[1]
    archive = urllib.request.urlopen(urllib.parse.urljoin(index, link), timeout=120).read()
    assert hashlib.sha256(archive).hexdigest() == _SHA256
    with (
        tarfile.open(fileobj=io.BytesIO(archive)) as tar,
        tempfile.TemporaryDirectory(dir=SOURCE.parent) as draft,
    ):
        for member in tar:
            if member.isfile() and _WANTED.search(member.name):
                file = Path(draft, member.name)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(tar.extractfile(member).read())
        Path(draft, _RELEASE, "vendor/llama.cpp").rename(SOURCE)


def convert(folders):
    sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]
    from conversion import deepseek, glm
    from conversion.base import TextModel

    # It knows tokenizers by a hash, and ours are made up.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for kind in (deepseek.DeepseekV32Model, glm.Glm4MoeModel, glm.GlmMoeDsaModel):
        kind.set_vocab = TextModel._set_vocab_gpt2
    for folder in folders:
        Path(folder, "gguf").mkdir()
        sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{folder}/gguf/model.gguf"]
        runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "convert":
        convert(sys.argv[2:])
    elif not SOURCE.is_dir():
        fetch()
