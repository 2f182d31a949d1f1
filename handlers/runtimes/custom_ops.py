"""The operations that TensorFlow Serving has built in, and TensorFlow's own package lacks."""

from __future__ import annotations

import re
from pathlib import Path

# For each package, how the names of its operations begin, and its libraries that define them.
_NAMES = {
    "tensorflow-text": (
        b"CaseFoldUTF8|ConstrainedSequence|FastBertNormalize|FastWordpiece|FindSourceOffsets|"
        b"MaxSpanningTree|NormalizeUTF8|PhraseTokenize|RegexSplit|SentenceFragments|Sentencepiece|"
        b"SplitMergeTokenize|TFText>|TokenizerFromLogits|UnicodeScriptTokenize|"
        b"WhitespaceTokenize|WordpieceTokenize"
    ),
    "tensorflow-decision-forests": b"SimpleML",
}
LIBRARIES = {
    "tensorflow-text": "python/ops/*.so",
    "tensorflow-decision-forests": "tensorflow/ops/inference/*.so",
}


def packages(folder: Path) -> list[str]:
    """Return the op packages that a SavedModel needs.

    The graph's bytes are searched, because planning has no TensorFlow to parse them with.
    """
    graph = (folder / "saved_model.pb").read_bytes()
    # A node's operation is its field 2: that tag, a length, and the name.
    return [
        name for name, ops in _NAMES.items() if re.search(rb"\x12[\x08-\x40](?:%s)" % ops, graph)
    ]
