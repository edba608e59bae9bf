"""Writing `policy/`: a whole model that plain transformers loads and samples from as we did."""

from ...data.files import atomic
from ...data.records import digest
from ...runtime.hub import ModelFiles
from ..policy import Speech, load_language_model
from .context import Run


def export_policy(
    run: Run, files: ModelFiles, base: ModelFiles | None = None, speech: Speech | None = None
) -> None:
    """An adapter is merged into `base`, in fp32. `speech` is the run's own unless given."""
    speech = speech or run.speech
    key = digest(
        files.fingerprint, base and base.fingerprint, speech.settings.model_dump(), speech.tokens.stops
    )

    def write() -> None:
        with atomic(run.folder.policy) as draft:
            speech.save(load_language_model(files, base), draft)

    if run.record("policy").get("key") != key or not run.ranks.on_main(run.folder.policy.exists):
        run.note("policy", None, None)
        run.ranks.on_main(write)
        run.note("policy", None, {"key": key})
