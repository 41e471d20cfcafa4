"""`ctranslate2_engine.py MODEL` prints the first token that CTranslate2 generates on the CPU."""

import sys

import ctranslate2

generator = ctranslate2.Generator(sys.argv[1], device="cpu")
print(generator.generate_batch([["<s>"]], max_length=2, min_length=1)[0].sequences_ids[0], flush=True)
