"""Training, loading and saving the tokenizer."""

from collections import Counter
from pathlib import Path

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


def train_tokenizer(corpus: Corpus, vocab_size: int) -> Tokenizer:
    """An uncased WordPiece tokenizer of at most `vocab_size` tokens, the same on every run.

    The library's trainer breaks ties by token number, and numbers the alphabet in the order of a randomly
    seeded hash table. Handing it the whole alphabet in a fixed order makes everything after that repeatable.
    """
    draft = _wordpiece({})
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
    draft.train_from_iterator(corpus.lines(), trainer)

    return _with_special_tokens(_wordpiece(draft.get_vocab()))


def _with_special_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Makes it read `[MASK]` as one token and frame a text as training does, if it does not already."""
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    frame = [(token, tokenizer.token_to_id(token)) for token in (CLS, SEP)]
    if tokenizer.encode("").ids != [index for _, index in frame]:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{CLS} $A {SEP}", pair=f"{CLS} $A {SEP} $B:1 {SEP}:1", special_tokens=frame
        )
    return tokenizer


def _wordpiece(vocabulary: dict[str, int]) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=UNK, max_input_chars_per_word=LONGEST_WORD))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _alphabet(corpus: Corpus, tokenizer: Tokenizer, room: int) -> list[str]:
    """At most `room` tokens for the commonest characters: `x`, and `##x` if it can continue a word."""
    raw: Counter[str] = Counter()
    for line in corpus.lines():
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
    """From a tokenizer.json, or from a folder or hub model that has one."""
    path = Path(source) if Path(source).is_file() else folder.require_file(source, TOKENIZER)
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises no narrower type
        raise ValueError(f"{path} is not a {TOKENIZER}: {error}") from error
    if missing := [token for token in SPECIAL_TOKENS if tokenizer.token_to_id(token) is None]:
        raise ValueError(f"{source} is not a BERT tokenizer: it lacks {', '.join(missing)}")
    if (unknown := getattr(tokenizer.model, "unk_token", None)) not in (UNK, None):
        raise ValueError(f"{source} is not a BERT tokenizer: it writes {unknown} for an unknown word, and not {UNK}")
    # Some are saved with these on, which would cut every long paragraph short.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return _with_special_tokens(tokenizer)


def trained_length(source: folder.Source) -> int | None:
    """The longest sequence that the model in this folder is meant for."""
    path = folder.find_file(source, TOKENIZER_CONFIG)
    length = None if path is None else folder.read_json(path).get("model_max_length")
    return length if isinstance(length, int) else None


def embedding_rows(tokenizer: Tokenizer) -> int:
    """One past the largest id, which is more than the number of tokens if ids have gaps."""
    return max(tokenizer.get_vocab().values()) + 1


def save_tokenizer(tokenizer: Tokenizer, out: Path, max_length: int) -> None:
    with folder.replacing(out / TOKENIZER) as partial:
        partial.write_text(tokenizer.to_str(), encoding="utf-8")
    roles = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
    folder.write_json(
        out / TOKENIZER_CONFIG,
        {
            # This class takes tokenizer.json as it is. BertTokenizer would rebuild it from its own defaults.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
            "model_max_length": max_length,
            **dict(zip(roles, SPECIAL_TOKENS, strict=True)),
        },
    )
