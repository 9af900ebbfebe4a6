"""A training run from end to end: write a corpus, learn from it, save the draft, measure it."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from plait_kernels.cpu.backend import CpuKernels
from plait_models.checkpoint import Checkpoint
from plait_models.decoder import Decoder
from plait_models.drafts.identity import bundled_draft, stamp
from plait_models.drafts.mtp import load_mtp
from plait_models.drafts.protocol import DraftModel
from plait_proto import shard_pb2 as pb
from plait_router.text.tokenizer import Tokenizer
from plait_router.text.tokenizer_files import load_tokenizer
from plait_server.speculation.drafting import depth_of
from plait_server.startup import loading
from plait_server.step.runner import Models
from plait_trainer import report
from plait_trainer.bulk_kernels import BulkKernels, has_fast_bf16
from plait_trainer.continued import ContinuedStudent
from plait_trainer.corpus import Corpus
from plait_trainer.data_file import DataFile
from plait_trainer.engine import LocalEngine
from plait_trainer.errors import TrainError
from plait_trainer.files import write_json, write_tensors
from plait_trainer.learning import Learner
from plait_trainer.progress import Advance, training_progress
from plait_trainer.prompts import OwnPrompts
from plait_trainer.settings import TrainSettings
from plait_trainer.slim_student import SlimStudent
from plait_trainer.students import EagleStudent, MedusaStudent, Student
from plait_trainer.workspace import check_output, locked, workspace
from plait_trainer.writing import Writer

log = logging.getLogger(__name__)

_USUAL_HEADS = TrainSettings.heads


def train(settings: TrainSettings) -> report.Report:
    check_output(settings.output)
    if (tokenizer := load_tokenizer(settings.target.model)) is None:
        raise TrainError(f"{settings.target_name} has no tokenizer.json, which training needs")
    prompts = OwnPrompts(tokenizer) if settings.data is None else _read_data(settings.data, tokenizer)
    if settings.target.threads:
        torch.set_num_threads(settings.target.threads)
    c_kernels = BulkKernels if has_fast_bf16(torch.device("cpu")) else CpuKernels
    # A draft model could not read the student's taps. Large batches are better served by the bulk kernels' head.
    plain = settings.target.model_copy(update={"speculate": 0, "head_screening": False})
    models, info = loading.load(plain, rank=0, c_kernels=c_kernels)
    target = models.target
    student = _student(settings, target)
    run = {
        "kind of draft": settings.kind,
        "model": target.fingerprint,
        "--data": prompts.source,
        "--heads": settings.heads if settings.kind == "medusa" else None,
        "--corpus": settings.corpus and str(settings.corpus.resolve()),
        "--from": student.digest if isinstance(student, ContinuedStudent) else None,
    }
    with workspace(settings.output, run, older={"model": target.norm_fingerprint}) as folder:
        with locked(place := settings.corpus or folder / "corpus"):
            corpus = Corpus(
                place,
                target.fingerprint,
                prompts.source,
                settings.max_disk_bytes,
                taps=student.taps,
                norm_fingerprint=target.norm_fingerprint,
            )

            def write(seconds: float, tokens: float, advance: Advance) -> None:
                """An engine's caches may take all the memory, so it lives for one turn."""
                engine = LocalEngine(models, info, tokenizer, corpus.index.taps)
                Writer(engine, prompts, corpus).write(seconds, advance, tokens)

            learner = _write_and_learn(settings, student, target, write, corpus, folder / "checkpoint.safetensors")
        _save_draft(settings, student, target, learner, corpus)
        del learner

        log.info(f"Wrote {settings.output}. Measuring it on {len(corpus.index.held_out)} held-out prompts")
        return _compare(settings, target, info, tokenizer, corpus)


def _student(settings: TrainSettings, target: Decoder) -> Student:
    student: Student
    if settings.kind == "medusa":
        student = MedusaStudent(target, settings.target_name, settings.heads)
    else:
        student = SlimStudent(target) if settings.kind == "slim" else EagleStudent(target)
    return ContinuedStudent(student, settings.start_from, target) if settings.start_from else student


def _read_data(path: Path, tokenizer: Tokenizer) -> DataFile:
    data = DataFile(path, tokenizer)
    log.info(f"{path} gives {data.chats:,} prompts to answer and {data.texts:,} pieces of text to go on with")
    return data


def _save_draft(settings: TrainSettings, student: Student, target: Decoder, learner: Learner, corpus: Corpus) -> None:
    half = torch.float16 if target.dtype == torch.float16 else torch.bfloat16
    weights = {name: tensor.to(half) for name, tensor in learner.weights().items()}
    scored, listed = student.vocabulary(learner.statistics)
    write_tensors(settings.output / student.file_name, weights | listed)
    about = stamp(target, settings.target_name, Checkpoint.open(settings.target.model).fields["model_type"])
    about["training"] = {"tokens_written": corpus.index.tokens, "tokens_learned": learner.tokens}
    write_json(settings.output / "config.json", student.config | {"scored_vocab_size": scored, "plait": about})


def _compare(
    settings: TrainSettings, target: Decoder, info: pb.InfoReply, tokenizer: Tokenizer, corpus: Corpus
) -> report.Report:
    def measure(drafter: DraftModel, positions: int) -> report.Report:
        info.drafter = type(drafter).__name__
        info.draft_depth = min(positions, depth_of(drafter))
        engine = LocalEngine(Models(target, drafter), info, tokenizer)
        return report.measure(engine, corpus.index.held_out, info.draft_depth)

    own = measure(Checkpoint.open(settings.output).load_draft(target), settings.heads)
    bundled = bundled_draft(target)
    default = Checkpoint.open(bundled).load_draft(target) if bundled else load_mtp(target)
    if default:
        # Too few heads are a weakness of the new draft, which must not hold the default one back too.
        rival = measure(default, max(settings.heads, _USUAL_HEADS) if settings.kind == "medusa" else settings.heads)
        depth = max(len(own.accepted), len(rival.accepted))  # a server's lookup is the same beside either draft
        figures = own.with_lookup(depth=depth), rival.with_lookup(depth=depth)
        comparison = report.Comparison(*figures, has_bundled=True, is_mtp=not bundled)
    else:
        comparison = report.Comparison(own.with_lookup(), own.with_lookup(drafts=False), has_bundled=False)
    return replace(own, comparison=comparison)


def _write_and_learn(
    settings: TrainSettings,
    student: Student,
    target: Decoder,
    write: Callable[[float, float, Advance], None],
    corpus: Corpus,
    checkpoint: Path,
) -> Learner:
    """Each has a budget, in seconds or with --tokens in tokens. If the disk fills up first, they take turns."""
    if settings.tokens:
        writing: float = settings.tokens
        learning = settings.tokens * settings.epochs
    else:
        writing = 60 * settings.minutes * student.writing_share
        learning = 60 * settings.minutes - writing

    def start_learning() -> Learner:
        return Learner(student, target, corpus, checkpoint, learning, in_tokens=bool(settings.tokens))

    def written() -> float:
        return min(writing, corpus.index.tokens if settings.tokens else corpus.index.seconds)

    def share_done() -> float:
        learned = learner.done / learning if learner else 0
        return student.writing_share * written() / writing + (1 - student.writing_share) * learned

    learner = start_learning() if checkpoint.exists() else None
    if share_done():
        learned = learner.tokens if learner else 0
        log.info(f"Resuming with {corpus.index.tokens:,} tokens written and {learned:,} learned")
    total = writing + learning
    with training_progress(total, total * share_done(), share_done if settings.tokens else None) as advance:
        while learner is None or learner.done < learning:
            learning_is_behind = corpus.is_full and (learner is None or learner.done < learning * (written() / writing))
            if (left := writing - written()) and not learning_is_behind:
                seconds, tokens = (math.inf, left) if settings.tokens else (left, math.inf)
                write(seconds, tokens, advance)
            learner = learner or start_learning()
            learner.learn(learning * (written() / writing), advance)
    return learner
