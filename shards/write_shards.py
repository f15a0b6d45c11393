#!/usr/bin/env python3
"""`streampack write` as a script: python shards/write_shards.py INPUT... --out DIR --tokenizer NAME"""

import sys

from streampack.cli.main import main

if __name__ == "__main__":
    main(["write", *sys.argv[1:]])
