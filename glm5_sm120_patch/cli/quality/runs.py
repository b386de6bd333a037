"""A server's scores for a text, and the file that keeps them."""

import contextlib
import dataclasses
import hashlib
import json
import math
from pathlib import Path

from glm5_sm120_patch.checkpoint import json_text
from glm5_sm120_patch.checkpoint.files import Folder
from glm5_sm120_patch.cli import console
from glm5_sm120_patch.cli.client import Broken, Client
from glm5_sm120_patch.core.errors import Refusal

FORMAT = 1
MOST_TOKENS = 1 << 20
_CHARACTERS_PER_TOKEN = 16  # far more than any prose or code has
_MOST_BYTES = 1 << 26


@dataclasses.dataclass(frozen=True)
class Run:
    """It holds digests of the text and its tokens, and neither of those."""

    model: str
    tokens: int
    """The most tokens that were asked for."""
    context: int
    """The length of the prompts into which they were cut."""
    text_sha256: str
    tokens_sha256: str
    log_probs: list[list[float]]
    """For each prompt, that of every token but its first."""
    best_tokens: list[list[int]]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(sum(map(sum, self.log_probs)))


def measure(client: Client, path: Path, tokens: int, context: int, earlier: Run | None) -> Run:
    """Score the start of a text. With an `earlier` run, first refuse what cannot be compared."""
    text = _start_of(path, tokens * _CHARACTERS_PER_TOKEN)
    if earlier and earlier.text_sha256 != _digest(text):
        raise Refusal(f"the saved run is of another text than {path}. Give the same one.")
    ids = client.tokenize(text)[:tokens]
    if earlier and earlier.tokens_sha256 != _digest(ids):
        raise Refusal(
            "the saved run's server had another tokenizer, so its tokens cannot be compared. "
            "Serve both with the same --tokenizer."
        )
    prompts = [ids[at : at + context] for at in range(0, len(ids) - 1, context)]
    if not prompts:
        raise Refusal(f"{path} has fewer than two tokens. Give a text of some pages.")
    scores = []
    for number, prompt in enumerate(prompts, 1):
        console.progress(number, len(prompts), f"a prompt of {len(prompt):,} tokens")
        scores.append(client.score(prompt))
    log_probs = [[log_prob for log_prob, _ in each] for each in scores]
    best = [[token for _, token in each] for each in scores]
    run = Run(client.model, tokens, context, _digest(text), _digest(ids), log_probs, best)
    if not run.is_finite:
        raise Broken("the server gives log-probabilities that are no numbers. Read its log.")
    if earlier and _lengths(earlier) != _lengths(run):
        raise Refusal("the saved run lacks some of its scores. Make it again.")
    return run


def save(run: Run, path: Path) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            json.dump({"format": FORMAT, **vars(run)}, file)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}. Give --save another.") from error


def load(path: Path) -> Run:
    import pydantic  # openai brings it

    files = Folder(path.parent, [path.name])
    if path.name not in files.sizes:
        raise Refusal(f"{path} is no file. Give --against a run that --save wrote.")
    saved = {}
    with contextlib.suppress(Refusal):  # whose advice is for a model's files
        saved = json_text.read(files, path.name, _MOST_BYTES).content
    if type(version := saved.get("format")) is int and version > FORMAT:
        raise Refusal(f"{path} has format {version}, and we read {FORMAT}. Upgrade this package.")
    try:
        run = pydantic.TypeAdapter(Run).validate_python(saved)
    except pydantic.ValidationError:
        run = None
    has_sizes = run and run.context > 1 and 1 < run.tokens <= MOST_TOKENS
    if not (run and version == FORMAT and has_sizes and run.is_finite):
        raise Refusal(f"{path} is no saved run. Give --against one that --save wrote.")
    return run


def _start_of(path: Path, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(characters)
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}. Give a text file.") from error
    except UnicodeDecodeError as error:
        raise Refusal(f"{path} is not UTF-8 text. Save it as that.") from error


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


def _lengths(run: Run) -> list[int]:
    return [*map(len, run.log_probs), *map(len, run.best_tokens)]
