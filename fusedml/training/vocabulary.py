"""Training, loading and saving the tokenizer."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from fusedml.models import folder
from fusedml.training.corpus import Corpus

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS = PAD, UNK, CLS, SEP, MASK = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"

# The rarest characters, up to this share of the text, become [UNK] instead of taking places in the vocabulary.
_UNCOVERED_SHARE = 5e-5
_ALPHABET_SHARE_OF_VOCABULARY = 0.8
# WordPiece gives [UNK] for any longer word.
LONGEST_WORD = 100
NOTABLE_UNKNOWN_SHARE = 0.01
# The trainer holds every distinct word, so a longer text is sampled. This is some five million words.
_MOST_CHARACTERS = 32_000_000


def train_tokenizer(corpus: Corpus, vocab_size: int, cased: bool = False) -> Tokenizer:
    """A WordPiece tokenizer of at most `vocab_size` tokens, the same on every run.

    The library's trainer breaks ties by token number, and numbers the alphabet in the order of a randomly
    seeded hash table. Handing it the whole alphabet in a fixed order makes everything after that repeatable.
    """
    draft = _wordpiece({}, cased)
    room = int(_ALPHABET_SHARE_OF_VOCABULARY * (vocab_size - len(SPECIAL_TOKENS)))
    alphabet = _alphabet(corpus, draft, room)
    characters = [token for token in alphabet if len(token) == 1]
    if not characters:
        raise ValueError("the corpus holds only characters that the tokenizer drops, such as control codes")
    # The trainer's time is quadratic in a word's length, and it would learn nothing usable from a long one.
    too_long = pre_tokenizers.Split(Regex(f".{{{LONGEST_WORD + 1},}}"), "removed")
    draft.pre_tokenizer = pre_tokenizers.Sequence([draft.pre_tokenizer, too_long])
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        special_tokens=[*SPECIAL_TOKENS, *sorted(alphabet)],
        initial_alphabet=characters,
        limit_alphabet=len(characters),
        show_progress=False,
    )
    draft.train_from_iterator(_sample(corpus, "Counting words"), trainer)

    return _with_special_tokens(_wordpiece(draft.get_vocab(), cased))


def _sample(corpus: Corpus, task: str) -> Iterator[str]:
    """Lines from all through the text, the same ones each time."""
    share, credit = _MOST_CHARACTERS / max(corpus.characters, 1), 0.0
    for line in corpus.lines(task):
        if credit >= 0:
            credit -= len(line)
            yield line
        credit += share * len(line)


def _with_special_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Makes it read `[MASK]` as one token and frame a text as training does, if it does not already."""
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    frame = [(token, tokenizer.token_to_id(token)) for token in (CLS, SEP)]
    if tokenizer.encode("").ids != [index for _, index in frame]:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{CLS} $A {SEP}", pair=f"{CLS} $A {SEP} $B:1 {SEP}:1", special_tokens=frame
        )
    return tokenizer


def _wordpiece(vocabulary: dict[str, int], cased: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=UNK, max_input_chars_per_word=LONGEST_WORD))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=not cased)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _alphabet(corpus: Corpus, tokenizer: Tokenizer, room: int) -> list[str]:
    """At most `room` tokens for the commonest characters: `x`, and `##x` if it can continue a word."""
    raw: Counter[str] = Counter()
    for line in _sample(corpus, "Counting characters"):
        raw.update(line)
    counts: Counter[str] = Counter()
    for character, count in raw.items():
        for normal in "".join(tokenizer.normalizer.normalize_str(character).split()):
            counts[normal] += count

    tokens: list[str] = []
    uncovered = total = counts.total()
    for character, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        words = tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(f"a{character}"))
        forms = [character, f"##{character}"] if len(words) == 1 else [character]
        if uncovered <= _UNCOVERED_SHARE * total or len(tokens) + len(forms) > room:
            break
        tokens += forms
        uncovered -= count
    return tokens


def load_tokenizer(source: folder.Source) -> Tokenizer:
    """From a tokenizer.json, or from a folder or hub model that has one or a vocab.txt."""
    path = Path(source) if Path(source).is_file() else folder.find_file(source, TOKENIZER)
    tokenizer = _from_word_list(source) if path is None else _from_json(path)
    if missing := [token for token in SPECIAL_TOKENS if tokenizer.token_to_id(token) is None]:
        raise ValueError(f"{source} is not a BERT tokenizer: it lacks {', '.join(missing)}")
    if (unknown := getattr(tokenizer.model, "unk_token", None)) not in (UNK, None):
        raise ValueError(f"{source} is not a BERT tokenizer: it writes {unknown} for an unknown word, and not {UNK}")
    # Some are saved with these on, which would cut every long paragraph short.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return _with_special_tokens(tokenizer)


def _from_json(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises no narrower type
        raise ValueError(f"{path} is not a {TOKENIZER}: {error}") from error


def _from_word_list(source: folder.Source) -> Tokenizer:
    """As older BERT checkpoints have it."""
    if (path := folder.find_file(source, "vocab.txt")) is None:
        raise FileNotFoundError(f"{source} has no {TOKENIZER} or vocab.txt")
    settings, tokens = _settings(source), path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    tokenizer = _wordpiece(
        {token: index for index, token in enumerate(tokens)}, not settings.get("do_lower_case", True)
    )
    tokenizer.normalizer.strip_accents = settings.get("strip_accents")
    tokenizer.normalizer.handle_chinese_chars = settings.get("tokenize_chinese_chars", True)
    return tokenizer


def _settings(source: folder.Source) -> dict[str, Any]:
    path = folder.find_file(source, TOKENIZER_CONFIG)
    return {} if path is None else folder.read_json(path)


def for_prompts(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that opens a text and does not close it, so that a causal model will go on."""
    copy, opening = Tokenizer.from_str(tokenizer.to_str()), [(CLS, tokenizer.token_to_id(CLS))]
    copy.post_processor = processors.TemplateProcessing(single=f"{CLS} $A", pair=f"{CLS} $A $B", special_tokens=opening)
    if isinstance(copy.decoder, decoders.WordPiece):
        # That one drops the space before the first word, and a pipeline decodes what follows the prompt by itself.
        spacing = decoders.Replace(Regex(r"\A(?!##|[.,!?]\z)"), " "), decoders.Replace(Regex(r"\A##"), "")
        copy.decoder = decoders.Sequence(list(spacing))
    return copy


def digest_of(tokenizer: Tokenizer) -> str:
    """Of what it does to text, and not of its JSON, which the library's next version may write differently."""
    probe = tokenizer.encode("Caf\u00e9 \u4e2d\u6587, don't").ids
    return hashlib.sha256(repr((sorted(tokenizer.get_vocab().items()), probe)).encode()).hexdigest()


def marks_continuations(tokenizer: Tokenizer) -> bool:
    return bool(getattr(tokenizer.model, "continuing_subword_prefix", None))


def continues_word(tokenizer: Tokenizer) -> np.ndarray:
    """For each id, whether its token is marked as a later piece of a word."""
    continues = np.zeros(embedding_rows(tokenizer), bool)
    if marks_continuations(tokenizer):
        mark = tokenizer.model.continuing_subword_prefix
        continues[[index for token, index in tokenizer.get_vocab().items() if token.startswith(mark)]] = True
    return continues


def trained_length(source: folder.Source) -> int | None:
    """The longest sequence that the model in this folder is meant for."""
    length = _settings(source).get("model_max_length")
    return length if isinstance(length, int) else None


def embedding_rows(tokenizer: Tokenizer) -> int:
    """One past the largest id, which is more than the number of tokens if ids have gaps."""
    return max(tokenizer.get_vocab().values()) + 1


def save_tokenizer(tokenizer: Tokenizer, out: Path, max_length: int) -> None:
    with folder.replacing(out / TOKENIZER) as partial:
        partial.write_text(tokenizer.to_str(), encoding="utf-8")
    # GPT-2 would add the embeddings of token types to its words'.
    types = ["token_type_ids"] * (tokenizer.token_to_id(SEP) in tokenizer.encode("").ids)
    roles = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
    folder.write_json(
        out / TOKENIZER_CONFIG,
        {
            # This class takes tokenizer.json as it is. BertTokenizer would rebuild it from its own defaults.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", *types, "attention_mask"],
            "model_max_length": max_length,
            **dict(zip(roles, SPECIAL_TOKENS, strict=True)),
        },
    )
