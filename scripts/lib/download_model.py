"""Downloads the files that the sample engine reads, and prints their folder."""

import sys

from huggingface_hub import snapshot_download

FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "model*.safetensors*",
]

if __name__ == "__main__":
    try:
        print(snapshot_download(sys.argv[1], allow_patterns=FILES))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
