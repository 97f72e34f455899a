"""Have llama-imatrix observe the trained test model, and store both of its formats.

python tests/oracle/make_imatrix.py LFMTOOL LLAMA_BIN
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODEL, OUT = ROOT / "tests/data/tiny-lfm2", ROOT / "tests/data/calibrate"
TOKENS = 4 * 512


def main() -> None:
    lfmtool, llama = sys.argv[1], Path(sys.argv[2])

    def count(text: str) -> int:
        printed = subprocess.run([lfmtool, "tokenize", MODEL, "--json", "-p", text], check=True, capture_output=True)
        return len(json.loads(printed.stdout)["ids"])

    # llama-imatrix drops a last, shorter window, so the text ends with a whole one.
    text = (ROOT / "lib/calibrate/text/prose.txt").read_text()[: 3 * TOKENS]
    while (excess := count(text) - TOKENS) > 0:
        text = text[:-excess]
    OUT.mkdir(exist_ok=True)
    (OUT / "text.txt").write_text(text)
    with tempfile.TemporaryDirectory() as work:
        model = Path(work) / "f32.gguf"
        subprocess.run([lfmtool, "convert", MODEL, "-o", model, "--type", "f32"], check=True)
        observe = [str(llama / "llama-imatrix"), "-m", str(model), "-f", "text.txt", "-c", "512", "-t", "1", "--no-ppl"]
        for kind in ("gguf", "dat"):
            subprocess.run([*observe, "-o", f"imatrix.{kind}", "--output-format", kind], check=True, cwd=OUT)


if __name__ == "__main__":
    main()
