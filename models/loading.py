"""Opening a trained model of any family. Each reader is imported only if needed, for speed."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from topicmill.common.errors import TopicmillError
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.models.fasttext.settings import VECTOR_MODELS
from topicmill.models.model_file import (
    CORPUS_NAME,
    FASTTEXT_MAGIC,
    FINISHED_REPLACEMENT_NAME,
    MODEL_FORMAT,
    MODEL_NAME,
    SETTINGS_NAME,
)

if TYPE_CHECKING:
    from topicmill.models.base import TopicModel
    from topicmill.models.fasttext.model import VectorModel

TrainedModel: TypeAlias = "TopicModel | VectorModel"
HDF5_MAGIC = b"\x89HDF"
TAR_MAGIC, TAR_MAGIC_OFFSET = b"ustar", 257
UNSUPPORTED_ARCHIVES = ".7z", ".rar", ".lz4", ".lz", ".lzma", ".br", ".z"


def _read_magic(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise TopicmillError(f"{path}: {error.strerror}") from error


def _read_binary(path: Path, content_path: Path, magic: bytes) -> TrainedModel:
    """Read a fastText or HDF5 model from `content_path`: `path` or its decompressed copy."""
    if magic == FASTTEXT_MAGIC:
        from topicmill.models.fasttext.fasttext_file import read_fasttext

        return read_fasttext(path, content_path)
    with MODEL_FORMAT.open(content_path) as file:
        if file.attrs["model"] in VECTOR_MODELS:
            from topicmill.models.fasttext.serialization import read_vector_model

            return read_vector_model(path, file)
        if file.attrs["model"] == "lda":
            from topicmill.models.gibbs.serialization import read_lda_model

            return read_lda_model(path, file)
        from topicmill.models.em.serialization import read_em_model

        return read_em_model(path, file)


def _read_text_or_compressed(path: Path) -> TrainedModel:
    from topicmill.models.compressed_file import ModelInputFile

    file = ModelInputFile(path)
    header, suffix = file.read_header(TAR_MAGIC_OFFSET + len(TAR_MAGIC))
    if header.startswith((HDF5_MAGIC, FASTTEXT_MAGIC)):
        with file.extract() as copy_path:
            try:
                return _read_binary(path, copy_path, header[:4])
            except TopicmillError as error:
                raise type(error)(str(error).replace(str(copy_path), str(path))) from error
    if header.startswith(b"#doc "):
        from topicmill.models.gibbs.mallet_state import read_mallet_state

        return read_mallet_state(file)
    is_tar = b"\0" in header and header[TAR_MAGIC_OFFSET:] == TAR_MAGIC
    if is_tar or suffix in UNSUPPORTED_ARCHIVES:
        archive_format = "tar" if is_tar else suffix
        raise TopicmillError(
            f"{path}: cannot read a model from a {archive_format} archive; extract it first"
        )
    if suffix in (".vec", ".txt"):
        from topicmill.models.fasttext.vec_file import read_vec

        return read_vec(file)
    if suffix in (".bin", ".ftz"):
        raise TopicmillError(
            f"{path}: not a fastText model: its first bytes differ; word2vec's .bin is another"
            " format"
        )
    if not header.startswith(_read_magic(path)):
        raise TopicmillError(
            f"{path}: the decompressed content is not a model; text vectors need the suffix .vec"
            " or .txt"
        )
    return _read_binary(path, path, header[:4])  # raises HDF5's description of the damage


def load_model(run: Path) -> TrainedModel:
    path = run / MODEL_NAME if run.is_dir() else run
    if not path.exists() and (run / SETTINGS_NAME).exists():
        raise TopicmillError(
            f"{run}: training has not finished; unless `topicmill status` shows a running job,"
            " continue it with --resume"
        )
    magic = _read_magic(path) if path.is_file() else HDF5_MAGIC
    if magic in (HDF5_MAGIC, FASTTEXT_MAGIC):
        return _read_binary(path, path, magic)
    return _read_text_or_compressed(path)


def require_topic_model(run: Path, model: TrainedModel) -> "TopicModel":
    """Return `model`, which was loaded from `run`, or raise if it has no topics."""
    from topicmill.models.base import TopicModel

    if not isinstance(model, TopicModel):
        raise TopicmillError(f"{run}: is a {model.recipe.model} model, which has no topics")
    return model


def load_topic_model(run: Path, level: int | None = None) -> "TopicModel":
    model = require_topic_model(run, load_model(run))
    return model.level(level) if level else model


def load_vector_model(run: Path) -> "VectorModel":
    from topicmill.models.fasttext.model import VectorModel

    return model if isinstance(model := load_model(run), VectorModel) else model.embeddings


def open_training_corpus(model: "TopicModel") -> PackedCorpus:
    path = model.path.with_name(CORPUS_NAME)
    # If --overwrite was interrupted just after it replaced the model, the corpus has yet to move.
    candidates = path.parent / FINISHED_REPLACEMENT_NAME / CORPUS_NAME, path
    for candidate in filter(Path.exists, candidates):
        if (corpus := PackedCorpus(candidate)).fingerprint == model.training["corpus"]:
            return corpus
    raise TopicmillError(f"{path}: is gone, or is not the model's corpus; name the documents")
