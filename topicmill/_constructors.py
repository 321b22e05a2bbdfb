"""The estimators' constructors. Do not edit: `make docs` generates this file."""

from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from typing import Literal

from topicmill._estimator import Estimator

# fmt: off


class LDAConstructor(Estimator):
    _model_names = ("lda",)

    def __init__(
        self,
        n_topics: int | str | Sequence[int] = 20,
        *,
        seed: int = 0,
        restarts: int = 1,
        schedule: Literal["rotate", "async", "sync"] = "rotate",
        staleness: int | None = None,
        passes: int | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        anneal: bool = True,
        remember: float | None = None,
        average: int | None = None,
        sampler: Literal["dense", "sparse", "mh"] | None = None,
        init: Literal["sequential", "random", "sparse"] | None = None,
        format: Literal["text", "jsonl", "json", "csv", "tsv", "plain-tsv", "xlsx", "parquet",
            "ris", "medline", "wos", "bibtex", "html", "vw", "mallet", "uci", "mm", "ldac",
            "libsvm"] | None = None,
        encoding: str = "utf-8",
        text_field: str = "text",
        id_field: str = "id",
        title_field: str = "title",
        label_field: str | None = None,
        label: str = "__label__",
        date_field: str | None = None,
        date_order: Literal["dmy", "mdy"] | None = None,
        list_separator: str | None = None,
        sheet: str | None = None,
        vocabulary: str | PathLike[str] | None = None,
        pretokenized: bool = False,
        language: str | None = None,
        stop_words: str | PathLike[str] | Collection[str] | None = None,
        builtin_stop_words: bool = True,
        reduce: Literal["stems", "lemmas"] | None = None,
        phrases: Literal["tokens", "modality"] | None = None,
        min_df: int | None = None,
        max_df: float | None = None,
        max_words: int | None = None,
        threads: int | None = None,
        servers: int | None = None,
        memory: str | None = None,
        scratch: str | PathLike[str] | None = None,
        snapshot_every: float = 300,
        timeout: float = 60,
        trace: bool = False,
        config: str | PathLike[str] | None = None,
        run: str | PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        verbose: bool = False,
    ) -> None:
        """Store the parameters, which `fit` validates.

        Parameters
        ----------
        n_topics : int | str | Sequence[int], default=20
            The number of topics, or those of a hierarchy's levels, as 20,200,1000.
        seed : int, default=0
            The same seed and layout give the same model.
        restarts : int, default=1
            Train from this many seeds and keep the model with the highest likelihood.
        schedule : Literal["rotate", "async", "sync"], default="rotate"
            How workers share the model: by rotation, with no barrier, or with one merge at the end
            of each pass.
        staleness : int | None, default=None
            Passes by which a worker may lead the slowest, under `async`. By default 1.
        passes : int | None, default=None
            Passes over the corpus. By default `lda` runs until the likelihood converges, EM 30
            passes or 10 if online, embeddings 5, and a classifier more for fewer documents.
        alpha : float | None, default=None
            The document-topic prior. By default `lda` and `lda-vb` learn one for each topic, and
            `lda-map` takes 1.1.
        beta : float | None, default=None
            The topic-word prior. By default `lda` and `lda-vb` learn it, and `lda-map` takes 1.01.
        anneal : bool, default=True
            Anneal the first passes of `lda` and `lda-vb`, which speeds up convergence.
        remember : float | None, default=None
            With partial_fit, the fraction of the old counts to retain. By default all, or none if
            the model was trained only on this corpus.
        average : int | None, default=None
            Average the counts of this many final passes. By default up to 10 after annealing with
            at most 10,000 topics, and otherwise 1.
        sampler : Literal["dense", "sparse", "mh"] | None, default=None
            The sampler. By default the fastest for the corpus and topic count.
        init : Literal["sequential", "random", "sparse"] | None, default=None
            How token topics are initialized. The default depends on the sampler.
        format : Literal["text", "jsonl", "json", "csv", "tsv", "plain-tsv", "xlsx", "parquet",
            "ris", "medline", "wos", "bibtex", "html", "vw", "mallet", "uci", "mm", "ldac",
            "libsvm"] | None, default=None
            The file format. By default it is detected from names and contents.
        encoding : str, default="utf-8"
            The text encoding, if it is not Unicode.
        text_field : str, default="text"
            The field, column or namespace that holds the text, or a comma-separated list of them.
            Use dots to address nested objects.
        id_field : str, default="id"
            The field that holds a document's id.
        title_field : str, default="title"
            The field that search shows as the title.
        label_field : str | None, default=None
            The field that holds the labels. For a classifier, by default `label`.
        label : str, default="__label__"
            The prefix that marks a word as a label.
        date_field : str | None, default=None
            The field that holds a document's date.
        date_order : Literal["dmy", "mdy"] | None, default=None
            The order of day and month in 01/02/2024. By default it is inferred.
        list_separator : str | None, default=None
            The separator of labels or tokens within one cell.
        sheet : str | None, default=None
            The sheet to read, if a workbook has several.
        vocabulary : str | PathLike[str] | None, default=None
            The vocabulary file of a bag-of-words format. By default it is looked up in the input's
            directory.
        pretokenized : bool, default=False
            Split on white space and keep every token, with no filtering.
        language : str | None, default=None
            The language of stop words, stems and lower-casing, such as `ru` or `zh`. By default it
            is detected.
        stop_words : str | PathLike[str] | Collection[str] | None, default=None
            Words to drop, as a comma-separated list: `auto` (the default) for the detected
            languages, `none`, languages such as `de,en`, or files of additional words. May be
            repeated. In Python or TOML, also a list of additional words.
        builtin_stop_words : bool, default=True
            Whether the built-in stop words are dropped as well as custom ones.
        reduce : Literal["stems", "lemmas"] | None, default=None
            Stem or lemmatize words. Each needs the extra of the same name.
        phrases : Literal["tokens", "modality"] | None, default=None
            Detect collocations. They replace their words (`tokens`), or form the modality `phrases`
            (`modality`).
        min_df : int | None, default=None
            Drop words that occur in fewer documents. By default 1, or 2 for at least 100 documents,
            or 5 for at least 5,000.
        max_df : float | None, default=None
            Drop words that occur in a larger fraction of the documents. By default 0.7, ignoring
            documents in which the word is rare, or 1 below 100 documents.
        max_words : int | None, default=None
            Keep at most this many words, the most frequent ones.
        threads : int | None, default=None
            Threads of each worker rank. By default the workers divide the CPUs.
        servers : int | None, default=None
            Server ranks. By default as many as keep the workers busy, or more if memory requires
            it.
        memory : str | None, default=None
            The memory limit of each rank, such as 2G or 500M; what does not fit is streamed from
            disk. By default the limit of the host.
        scratch : str | PathLike[str] | None, default=None
            A directory for streamed data, ideally on a local disk. By default the run directory.
        snapshot_every : float, default=300
            Seconds between snapshots.
        timeout : float, default=60
            End the job if a rank does not answer, or all worker threads are blocked, for this many
            seconds.
        trace : bool, default=False
            Write trace.json, a timeline that Perfetto opens.
        config : str | PathLike[str] | None, default=None
            A TOML file or preset. Arguments override it.
        run : str | PathLike[str] | None, default=None
            The run directory. By default a temporary one.
        resume : bool, default=False
            Resume from the last snapshot in `run`, if there is one.
        overwrite : bool, default=False
            Replace the existing run in `run`.
        verbose : bool, default=False
            Print progress to standard error instead of logging it.
        """
        self._store_parameters(locals())


class ARTMConstructor(Estimator):
    _model_names = ("artm", "plsa", "lda-map", "lda-vb")

    def __init__(
        self,
        n_topics: int | str | Sequence[int] = 20,
        *,
        model: Literal["artm", "plsa", "lda-map", "lda-vb"] = "artm",
        seed: int = 0,
        restarts: int = 1,
        passes: int | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        anneal: bool = True,
        remember: float | None = None,
        parent_weight: float = 1,
        link_sparsity: float = 0.05,
        pairs: float = 0,
        pair_window: int = 5,
        pair_subsample: float = 0,
        smooth_order: float = 0,
        order_window: float = 30,
        update: Literal["offline", "online", "delayed"] = "offline",
        steps: int = 10,
        round_size: int | None = None,
        tau0: float | None = None,
        kappa: float | None = None,
        init_zeros: float = 0,
        regularizer: str | Sequence[str] | None = None,
        background: int | None = None,
        score_every: int = 10,
        format: Literal["text", "jsonl", "json", "csv", "tsv", "plain-tsv", "xlsx", "parquet",
            "ris", "medline", "wos", "bibtex", "html", "vw", "mallet", "uci", "mm", "ldac",
            "libsvm"] | None = None,
        encoding: str = "utf-8",
        text_field: str = "text",
        id_field: str = "id",
        title_field: str = "title",
        modality: str | Sequence[str] | Mapping[str, float] | None = None,
        text_modality: str | Sequence[str] | None = None,
        transaction: str | Sequence[str] | None = None,
        type_field: str | None = None,
        weight_field: str | None = None,
        type_weight: str | Sequence[str] | Mapping[str, float] | None = None,
        label_field: str | None = None,
        label: str = "__label__",
        date_field: str | None = None,
        date_order: Literal["dmy", "mdy"] | None = None,
        list_separator: str | None = None,
        sheet: str | None = None,
        vocabulary: str | PathLike[str] | None = None,
        pretokenized: bool = False,
        language: str | None = None,
        stop_words: str | PathLike[str] | Collection[str] | None = None,
        builtin_stop_words: bool = True,
        reduce: Literal["stems", "lemmas"] | None = None,
        phrases: Literal["tokens", "modality"] | None = None,
        sentences: bool = False,
        min_df: int | None = None,
        max_df: float | None = None,
        max_words: int | None = None,
        threads: int | None = None,
        servers: int | None = None,
        memory: str | None = None,
        scratch: str | PathLike[str] | None = None,
        snapshot_every: float = 300,
        timeout: float = 60,
        trace: bool = False,
        config: str | PathLike[str] | None = None,
        run: str | PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        verbose: bool = False,
    ) -> None:
        """Store the parameters, which `fit` validates.

        Parameters
        ----------
        n_topics : int | str | Sequence[int], default=20
            The number of topics, or those of a hierarchy's levels, as 20,200,1000.
        model : Literal["artm", "plsa", "lda-map", "lda-vb"], default="artm"
            The model to train.
        seed : int, default=0
            The same seed and layout give the same model.
        restarts : int, default=1
            Train from this many seeds and keep the model with the highest likelihood.
        passes : int | None, default=None
            Passes over the corpus. By default `lda` runs until the likelihood converges, EM 30
            passes or 10 if online, embeddings 5, and a classifier more for fewer documents.
        alpha : float | None, default=None
            The document-topic prior. By default `lda` and `lda-vb` learn one for each topic, and
            `lda-map` takes 1.1.
        beta : float | None, default=None
            The topic-word prior. By default `lda` and `lda-vb` learn it, and `lda-map` takes 1.01.
        anneal : bool, default=True
            Anneal the first passes of `lda` and `lda-vb`, which speeds up convergence.
        remember : float | None, default=None
            With partial_fit, the fraction of the old counts to retain. By default all, or none if
            the model was trained only on this corpus.
        parent_weight : float, default=1
            In a hierarchy, the weight of the parent level relative to the documents.
        link_sparsity : float, default=0.05
            Strength of the sparsing of each topic's parent links.
        pairs : float, default=0
            Fraction of the training weight given to word pairs; 1 uses only pairs.
        pair_window : int, default=5
            Maximum token distance in a pair.
        pair_subsample : float, default=0
            In pairs, downweight words above this relative frequency; 0 disables it.
        smooth_order : float, default=0
            Weight of neighboring tokens, versus θ, in a token's topic.
        order_window : float, default=30
            Token distance at which a neighbor's weight decays to 1/e.
        update : Literal["offline", "online", "delayed"], default="offline"
            Update the model after each pass, or after each round of documents.
        steps : int, default=10
            E-step iterations per document.
        round_size : int | None, default=None
            Documents per round. By default, enough for 8 tokens per vocabulary word and 2,000
            tokens per topic.
        tau0 : float | None, default=None
            Learning rate offset: round i has weight (tau0 + i) ^ -kappa. By default 1.
        kappa : float | None, default=None
            Learning rate decay; see tau0. By default 0.5.
        init_zeros : float, default=0
            Fraction of Φ initialized to 0. It remains 0 unless smoothed.
        regularizer : str | Sequence[str] | None, default=None
            An `artm` regularizer, such as 'sparse-phi 0.2 topics=subject'. May be repeated, and
            replaces the default regularizers.
        background : int | None, default=None
            The number of background topics of `artm`. By default one topic in 20.
        score_every : int, default=10
            Interval, in passes, between the scores that use each topic's top words.
        format : Literal["text", "jsonl", "json", "csv", "tsv", "plain-tsv", "xlsx", "parquet",
            "ris", "medline", "wos", "bibtex", "html", "vw", "mallet", "uci", "mm", "ldac",
            "libsvm"] | None, default=None
            The file format. By default it is detected from names and contents.
        encoding : str, default="utf-8"
            The text encoding, if it is not Unicode.
        text_field : str, default="text"
            The field, column or namespace that holds the text, or a comma-separated list of them.
            Use dots to address nested objects.
        id_field : str, default="id"
            The field that holds a document's id.
        title_field : str, default="title"
            The field that search shows as the title.
        modality : str | Sequence[str] | Mapping[str, float] | None, default=None
            A field to model as a modality, as NAME or NAME=WEIGHT. The name `text` refers to the
            words. May be a list.
        text_modality : str | Sequence[str] | None, default=None
            A free-text field, such as a translation, to model as a modality with its own language
            and filters. May be a list.
        transaction : str | Sequence[str] | None, default=None
            Comma-separated columns whose tokens have a common topic in each row. Rows with the same
            id form one document. May be a list.
        type_field : str | None, default=None
            The column that names a transaction's type.
        weight_field : str | None, default=None
            The column that holds a transaction's weight.
        type_weight : str | Sequence[str] | Mapping[str, float] | None, default=None
            The weight of a transaction type, as NAME=WEIGHT. May be a list.
        label_field : str | None, default=None
            The field that holds the labels. For a classifier, by default `label`.
        label : str, default="__label__"
            The prefix that marks a word as a label.
        date_field : str | None, default=None
            The field that holds a document's date.
        date_order : Literal["dmy", "mdy"] | None, default=None
            The order of day and month in 01/02/2024. By default it is inferred.
        list_separator : str | None, default=None
            The separator of labels or tokens within one cell.
        sheet : str | None, default=None
            The sheet to read, if a workbook has several.
        vocabulary : str | PathLike[str] | None, default=None
            The vocabulary file of a bag-of-words format. By default it is looked up in the input's
            directory.
        pretokenized : bool, default=False
            Split on white space and keep every token, with no filtering.
        language : str | None, default=None
            The language of stop words, stems and lower-casing, such as `ru` or `zh`. By default it
            is detected.
        stop_words : str | PathLike[str] | Collection[str] | None, default=None
            Words to drop, as a comma-separated list: `auto` (the default) for the detected
            languages, `none`, languages such as `de,en`, or files of additional words. May be
            repeated. In Python or TOML, also a list of additional words.
        builtin_stop_words : bool, default=True
            Whether the built-in stop words are dropped as well as custom ones.
        reduce : Literal["stems", "lemmas"] | None, default=None
            Stem or lemmatize words. Each needs the extra of the same name.
        phrases : Literal["tokens", "modality"] | None, default=None
            Detect collocations. They replace their words (`tokens`), or form the modality `phrases`
            (`modality`).
        sentences : bool, default=False
            Assign all words of a sentence to the same topic.
        min_df : int | None, default=None
            Drop words that occur in fewer documents. By default 1, or 2 for at least 100 documents,
            or 5 for at least 5,000.
        max_df : float | None, default=None
            Drop words that occur in a larger fraction of the documents. By default 0.7, ignoring
            documents in which the word is rare, or 1 below 100 documents.
        max_words : int | None, default=None
            Keep at most this many words, the most frequent ones.
        threads : int | None, default=None
            Threads of each worker rank. By default the workers divide the CPUs.
        servers : int | None, default=None
            Server ranks. By default as many as keep the workers busy, or more if memory requires
            it.
        memory : str | None, default=None
            The memory limit of each rank, such as 2G or 500M; what does not fit is streamed from
            disk. By default the limit of the host.
        scratch : str | PathLike[str] | None, default=None
            A directory for streamed data, ideally on a local disk. By default the run directory.
        snapshot_every : float, default=300
            Seconds between snapshots.
        timeout : float, default=60
            End the job if a rank does not answer, or all worker threads are blocked, for this many
            seconds.
        trace : bool, default=False
            Write trace.json, a timeline that Perfetto opens.
        config : str | PathLike[str] | None, default=None
            A TOML file or preset. Arguments override it.
        run : str | PathLike[str] | None, default=None
            The run directory. By default a temporary one.
        resume : bool, default=False
            Resume from the last snapshot in `run`, if there is one.
        overwrite : bool, default=False
            Replace the existing run in `run`.
        verbose : bool, default=False
            Print progress to standard error instead of logging it.
        """
        self._store_parameters(locals())


class FastTextConstructor(Estimator):
    _model_names = ("skipgram", "cbow")

    def __init__(
        self,
        *,
        model: Literal["skipgram", "cbow"] = "skipgram",
        seed: int = 0,
        restarts: int = 1,
        passes: int | None = None,
        dim: int | None = None,
        lr: float | None = None,
        loss: Literal["ns", "hs", "softmax", "ova"] | None = None,
        neg: int | None = None,
        ws: int = 5,
        t: float = 0.0001,
        min_count: int | None = None,
        minn: int | None = None,
        maxn: int | None = None,
        bucket: int | None = None,
        pretrained_vectors: str | PathLike[str] | None = None,
        format: Literal["text", "jsonl", "json", "csv", "tsv", "plain-tsv", "xlsx", "parquet",
            "ris", "medline", "wos", "bibtex", "html", "vw", "mallet", "uci", "mm", "ldac",
            "libsvm"] | None = None,
        encoding: str = "utf-8",
        text_field: str = "text",
        id_field: str = "id",
        title_field: str = "title",
        label_field: str | None = None,
        label: str = "__label__",
        date_field: str | None = None,
        date_order: Literal["dmy", "mdy"] | None = None,
        list_separator: str | None = None,
        sheet: str | None = None,
        vocabulary: str | PathLike[str] | None = None,
        pretokenized: bool = False,
        language: str | None = None,
        stop_words: str | PathLike[str] | Collection[str] | None = None,
        builtin_stop_words: bool = True,
        reduce: Literal["stems", "lemmas"] | None = None,
        phrases: Literal["tokens", "modality"] | None = None,
        min_df: int | None = None,
        max_df: float | None = None,
        max_words: int | None = None,
        threads: int | None = None,
        servers: int | None = None,
        memory: str | None = None,
        scratch: str | PathLike[str] | None = None,
        snapshot_every: float = 300,
        timeout: float = 60,
        trace: bool = False,
        config: str | PathLike[str] | None = None,
        run: str | PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        verbose: bool = False,
    ) -> None:
        """Store the parameters, which `fit` validates.

        Parameters
        ----------
        model : Literal["skipgram", "cbow"], default="skipgram"
            The model to train.
        seed : int, default=0
            The same seed and layout give the same model.
        restarts : int, default=1
            Train from this many seeds and keep the model with the highest likelihood.
        passes : int | None, default=None
            Passes over the corpus. By default `lda` runs until the likelihood converges, EM 30
            passes or 10 if online, embeddings 5, and a classifier more for fewer documents.
        dim : int | None, default=None
            The vector dimension. By default 100, or for a classifier approximately the number of
            labels.
        lr : float | None, default=None
            The initial learning rate, which decays linearly to 0. By default 0.05; a classifier
            uses normalized steps.
        loss : Literal["ns", "hs", "softmax", "ova"] | None, default=None
            The loss: negative sampling, hierarchical softmax, or for a classifier softmax or one-
            versus-all. By default `ns`; a classifier's default depends on its labels.
        neg : int | None, default=None
            Negative samples per target with `--loss ns`. By default 5.
        ws : int, default=5
            The maximum context window on each side.
        t : float, default=0.0001
            Subsample words above this relative frequency; 0 disables it.
        min_count : int | None, default=None
            The minimum count of a word with a vector. By default 5; for a classifier 1.
        minn : int | None, default=None
            The minimum character n-gram length. For embeddings, by default 3.
        maxn : int | None, default=None
            The maximum character n-gram length, or 0 for none. Embeddings default to 6.
        bucket : int | None, default=None
            Hash buckets for n-grams. Only used ones take memory. By default 2,000,000.
        pretrained_vectors : str | PathLike[str] | None, default=None
            Initialize word vectors from a .vec file, .bin file or run directory.
        format : Literal["text", "jsonl", "json", "csv", "tsv", "plain-tsv", "xlsx", "parquet",
            "ris", "medline", "wos", "bibtex", "html", "vw", "mallet", "uci", "mm", "ldac",
            "libsvm"] | None, default=None
            The file format. By default it is detected from names and contents.
        encoding : str, default="utf-8"
            The text encoding, if it is not Unicode.
        text_field : str, default="text"
            The field, column or namespace that holds the text, or a comma-separated list of them.
            Use dots to address nested objects.
        id_field : str, default="id"
            The field that holds a document's id.
        title_field : str, default="title"
            The field that search shows as the title.
        label_field : str | None, default=None
            The field that holds the labels. For a classifier, by default `label`.
        label : str, default="__label__"
            The prefix that marks a word as a label.
        date_field : str | None, default=None
            The field that holds a document's date.
        date_order : Literal["dmy", "mdy"] | None, default=None
            The order of day and month in 01/02/2024. By default it is inferred.
        list_separator : str | None, default=None
            The separator of labels or tokens within one cell.
        sheet : str | None, default=None
            The sheet to read, if a workbook has several.
        vocabulary : str | PathLike[str] | None, default=None
            The vocabulary file of a bag-of-words format. By default it is looked up in the input's
            directory.
        pretokenized : bool, default=False
            Split on white space and keep every token, with no filtering.
        language : str | None, default=None
            The language of stop words, stems and lower-casing, such as `ru` or `zh`. By default it
            is detected.
        stop_words : str | PathLike[str] | Collection[str] | None, default=None
            Words to drop, as a comma-separated list: `auto` (the default) for the detected
            languages, `none`, languages such as `de,en`, or files of additional words. May be
            repeated. In Python or TOML, also a list of additional words.
        builtin_stop_words : bool, default=True
            Whether the built-in stop words are dropped as well as custom ones.
        reduce : Literal["stems", "lemmas"] | None, default=None
            Stem or lemmatize words. Each needs the extra of the same name.
        phrases : Literal["tokens", "modality"] | None, default=None
            Detect collocations. They replace their words (`tokens`), or form the modality `phrases`
            (`modality`).
        min_df : int | None, default=None
            Drop words that occur in fewer documents. By default 1, or 2 for at least 100 documents,
            or 5 for at least 5,000.
        max_df : float | None, default=None
            Drop words that occur in a larger fraction of the documents. By default 0.7, ignoring
            documents in which the word is rare, or 1 below 100 documents.
        max_words : int | None, default=None
            Keep at most this many words, the most frequent ones.
        threads : int | None, default=None
            Threads of each worker rank. By default the workers divide the CPUs.
        servers : int | None, default=None
            Server ranks. By default as many as keep the workers busy, or more if memory requires
            it.
        memory : str | None, default=None
            The memory limit of each rank, such as 2G or 500M; what does not fit is streamed from
            disk. By default the limit of the host.
        scratch : str | PathLike[str] | None, default=None
            A directory for streamed data, ideally on a local disk. By default the run directory.
        snapshot_every : float, default=300
            Seconds between snapshots.
        timeout : float, default=60
            End the job if a rank does not answer, or all worker threads are blocked, for this many
            seconds.
        trace : bool, default=False
            Write trace.json, a timeline that Perfetto opens.
        config : str | PathLike[str] | None, default=None
            A TOML file or preset. Arguments override it.
        run : str | PathLike[str] | None, default=None
            The run directory. By default a temporary one.
        resume : bool, default=False
            Resume from the last snapshot in `run`, if there is one.
        overwrite : bool, default=False
            Replace the existing run in `run`.
        verbose : bool, default=False
            Print progress to standard error instead of logging it.
        """
        self._store_parameters(locals())


class FastTextClassifierConstructor(Estimator):
    _model_names = ("classifier",)

    def __init__(
        self,
        *,
        seed: int = 0,
        restarts: int = 1,
        passes: int | None = None,
        dim: int | None = None,
        lr: float | None = None,
        loss: Literal["ns", "hs", "softmax", "ova"] | None = None,
        neg: int | None = None,
        min_count: int | None = None,
        min_count_label: int = 0,
        minn: int | None = None,
        maxn: int | None = None,
        word_ngrams: int | None = None,
        bucket: int | None = None,
        pretrained_vectors: str | PathLike[str] | None = None,
        format: Literal["text", "jsonl", "json", "csv", "tsv", "plain-tsv", "xlsx", "parquet",
            "ris", "medline", "wos", "bibtex", "html", "vw", "mallet", "uci", "mm", "ldac",
            "libsvm"] | None = None,
        encoding: str = "utf-8",
        text_field: str = "text",
        id_field: str = "id",
        title_field: str = "title",
        label_field: str | None = None,
        label: str = "__label__",
        date_field: str | None = None,
        date_order: Literal["dmy", "mdy"] | None = None,
        list_separator: str | None = None,
        sheet: str | None = None,
        vocabulary: str | PathLike[str] | None = None,
        pretokenized: bool = False,
        language: str | None = None,
        stop_words: str | PathLike[str] | Collection[str] | None = None,
        builtin_stop_words: bool = True,
        reduce: Literal["stems", "lemmas"] | None = None,
        phrases: Literal["tokens", "modality"] | None = None,
        min_df: int | None = None,
        max_df: float | None = None,
        max_words: int | None = None,
        threads: int | None = None,
        servers: int | None = None,
        memory: str | None = None,
        scratch: str | PathLike[str] | None = None,
        snapshot_every: float = 300,
        timeout: float = 60,
        trace: bool = False,
        config: str | PathLike[str] | None = None,
        run: str | PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        verbose: bool = False,
    ) -> None:
        """Store the parameters, which `fit` validates.

        Parameters
        ----------
        seed : int, default=0
            The same seed and layout give the same model.
        restarts : int, default=1
            Train from this many seeds and keep the model with the highest likelihood.
        passes : int | None, default=None
            Passes over the corpus. By default `lda` runs until the likelihood converges, EM 30
            passes or 10 if online, embeddings 5, and a classifier more for fewer documents.
        dim : int | None, default=None
            The vector dimension. By default 100, or for a classifier approximately the number of
            labels.
        lr : float | None, default=None
            The initial learning rate, which decays linearly to 0. By default 0.05; a classifier
            uses normalized steps.
        loss : Literal["ns", "hs", "softmax", "ova"] | None, default=None
            The loss: negative sampling, hierarchical softmax, or for a classifier softmax or one-
            versus-all. By default `ns`; a classifier's default depends on its labels.
        neg : int | None, default=None
            Negative samples per target with `--loss ns`. By default 5.
        min_count : int | None, default=None
            The minimum count of a word with a vector. By default 5; for a classifier 1.
        min_count_label : int, default=0
            The minimum count of a label.
        minn : int | None, default=None
            The minimum character n-gram length. For embeddings, by default 3.
        maxn : int | None, default=None
            The maximum character n-gram length, or 0 for none. Embeddings default to 6.
        word_ngrams : int | None, default=None
            The maximum word n-gram length of a classifier.
        bucket : int | None, default=None
            Hash buckets for n-grams. Only used ones take memory. By default 2,000,000.
        pretrained_vectors : str | PathLike[str] | None, default=None
            Initialize word vectors from a .vec file, .bin file or run directory.
        format : Literal["text", "jsonl", "json", "csv", "tsv", "plain-tsv", "xlsx", "parquet",
            "ris", "medline", "wos", "bibtex", "html", "vw", "mallet", "uci", "mm", "ldac",
            "libsvm"] | None, default=None
            The file format. By default it is detected from names and contents.
        encoding : str, default="utf-8"
            The text encoding, if it is not Unicode.
        text_field : str, default="text"
            The field, column or namespace that holds the text, or a comma-separated list of them.
            Use dots to address nested objects.
        id_field : str, default="id"
            The field that holds a document's id.
        title_field : str, default="title"
            The field that search shows as the title.
        label_field : str | None, default=None
            The field that holds the labels. For a classifier, by default `label`.
        label : str, default="__label__"
            The prefix that marks a word as a label.
        date_field : str | None, default=None
            The field that holds a document's date.
        date_order : Literal["dmy", "mdy"] | None, default=None
            The order of day and month in 01/02/2024. By default it is inferred.
        list_separator : str | None, default=None
            The separator of labels or tokens within one cell.
        sheet : str | None, default=None
            The sheet to read, if a workbook has several.
        vocabulary : str | PathLike[str] | None, default=None
            The vocabulary file of a bag-of-words format. By default it is looked up in the input's
            directory.
        pretokenized : bool, default=False
            Split on white space and keep every token, with no filtering.
        language : str | None, default=None
            The language of stop words, stems and lower-casing, such as `ru` or `zh`. By default it
            is detected.
        stop_words : str | PathLike[str] | Collection[str] | None, default=None
            Words to drop, as a comma-separated list: `auto` (the default) for the detected
            languages, `none`, languages such as `de,en`, or files of additional words. May be
            repeated. In Python or TOML, also a list of additional words.
        builtin_stop_words : bool, default=True
            Whether the built-in stop words are dropped as well as custom ones.
        reduce : Literal["stems", "lemmas"] | None, default=None
            Stem or lemmatize words. Each needs the extra of the same name.
        phrases : Literal["tokens", "modality"] | None, default=None
            Detect collocations. They replace their words (`tokens`), or form the modality `phrases`
            (`modality`).
        min_df : int | None, default=None
            Drop words that occur in fewer documents. By default 1, or 2 for at least 100 documents,
            or 5 for at least 5,000.
        max_df : float | None, default=None
            Drop words that occur in a larger fraction of the documents. By default 0.7, ignoring
            documents in which the word is rare, or 1 below 100 documents.
        max_words : int | None, default=None
            Keep at most this many words, the most frequent ones.
        threads : int | None, default=None
            Threads of each worker rank. By default the workers divide the CPUs.
        servers : int | None, default=None
            Server ranks. By default as many as keep the workers busy, or more if memory requires
            it.
        memory : str | None, default=None
            The memory limit of each rank, such as 2G or 500M; what does not fit is streamed from
            disk. By default the limit of the host.
        scratch : str | PathLike[str] | None, default=None
            A directory for streamed data, ideally on a local disk. By default the run directory.
        snapshot_every : float, default=300
            Seconds between snapshots.
        timeout : float, default=60
            End the job if a rank does not answer, or all worker threads are blocked, for this many
            seconds.
        trace : bool, default=False
            Write trace.json, a timeline that Perfetto opens.
        config : str | PathLike[str] | None, default=None
            A TOML file or preset. Arguments override it.
        run : str | PathLike[str] | None, default=None
            The run directory. By default a temporary one.
        resume : bool, default=False
            Resume from the last snapshot in `run`, if there is one.
        overwrite : bool, default=False
            Replace the existing run in `run`.
        verbose : bool, default=False
            Print progress to standard error instead of logging it.
        """
        self._store_parameters(locals())
