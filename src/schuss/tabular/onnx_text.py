"""ONNX nodes that turn labels into codes as a `LabelFeature` does, whatever their spacing and letter case."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from schuss.tabular.features import LabelFeature
from schuss.tabular.spellings import FLAGS, GAPS
from schuss.tabular.table import Kind

OPSET, IR_VERSION = 20, 9  # the first to split and join strings
ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 2
_SPACES = "\t\r\n\xa0"  # beside the plain one
_LEAST_WORDS = 7


@dataclass
class _Nodes:
    prefix: str
    made: list[Any] = field(default_factory=list)

    def add(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> str:
        """The name of the first output. An input is a name, or a list that becomes a constant."""
        from onnx import helper, numpy_helper

        names = [
            each
            if isinstance(each, str)
            else self.add("Constant", value=numpy_helper.from_array(np.array(each)))
            for each in inputs
        ]
        first = f"{self.prefix}{len(self.made)}"
        results = [first, *(f"{first}.{index}" for index in range(1, outputs))]
        self.made.append(helper.make_node(op, names, results, **attributes))
        return first


def encoding_nodes(features: Sequence[LabelFeature], prefix: str) -> tuple[list[Any], dict[str, str]]:
    """The nodes, and for each column the name of its codes. Each different text is tidied only once."""
    nodes, codes = _Nodes(prefix), {}
    for kind in dict.fromkeys(each.kind for each in features):
        vocabularies = {each.column: _vocabulary(each) for each in features if each.kind is kind}
        cells = nodes.add("Concat", *(nodes.add("Unsqueeze", name, [0]) for name in vocabularies), axis=0)
        texts = nodes.add("Unique", cells, outputs=3)
        places = nodes.add("Reshape", f"{texts}.2", nodes.add("Shape", cells), allowzero=1)
        texts = nodes.add("Concat", texts, [""], axis=0)  # the next nodes refuse an empty batch
        words = max(_LEAST_WORDS, *(text.count(" ") for each in vocabularies.values() for text in each))
        for space in (*_SPACES, ""):
            texts = _rejoined(nodes, texts, space, words.bit_length())
        if kind is Kind.CATEGORY:  # no other locale is on every machine
            texts = nodes.add("StringNormalizer", texts, case_change_action="LOWER", locale="C")
        for index, (name, vocabulary) in enumerate(vocabularies.items()):
            table: dict[str, Any] = {
                "keys_strings": list(vocabulary),
                "values_int64s": list(vocabulary.values()),
            }
            known = nodes.add("LabelEncoder", texts, domain=ML_DOMAIN, default_int64=0, **table)
            codes[name] = nodes.add("Gather", known, nodes.add("Gather", places, index))
    return nodes.made, codes


def _rejoined(nodes: _Nodes, texts: str, delimiter: str, rounds: int) -> str:
    """Splits each text into at most 2^rounds words, and joins them with a space after each."""
    width = 2**rounds
    words = nodes.add("StringSplit", texts, outputs=2, delimiter=delimiter, maxsplit=width - 1)
    blanks = nodes.add("Expand", [""], nodes.add("Concat", nodes.add("Shape", texts), [width], axis=0))
    words = nodes.add("Slice", nodes.add("Concat", words, blanks, axis=1), [0], [width], [1])
    words = nodes.add(
        "Where", nodes.add("Equal", words, [""]), words, nodes.add("StringConcat", words, [" "])
    )
    for _ in range(rounds):
        halves = [nodes.add("Slice", words, [start], [width], [1], [2]) for start in (0, 1)]
        words = nodes.add("StringConcat", *halves)
    return nodes.add("Squeeze", words, [1])


def _vocabulary(feature: LabelFeature) -> dict[str, int]:
    """The feature's own codes for each spelling that it has seen or expects, as the nodes would tidy it."""
    texts = [*feature.names, *feature.variants, *feature.keys, *sorted(GAPS), *FLAGS]
    texts += [f"{text}.0" for text in texts if text.isdigit()]
    texts += [
        case(text) for text in texts if not text.isascii() for case in (str.lower, str.upper, str.title)
    ]
    vocabulary: dict[str, int] = {}
    for text, code in feature.codes_of(texts).items():
        tidy = "".join(f"{word} " for word in re.findall(f"[^ {_SPACES}]+", text))
        if code:  # bytes change the case of ASCII alone, as the locale does
            vocabulary.setdefault(
                tidy.encode().lower().decode() if feature.kind is Kind.CATEGORY else tidy, code
            )
    return vocabulary
