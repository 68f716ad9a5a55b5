"""Lists one commit of a repository on the Hugging Face Hub, and downloads files from it."""

import contextlib
from functools import partial
from pathlib import Path

from hwcfg._base.deadline import run_with_deadline
from hwcfg._model import hub_access


class Repository:
    """The files of one commit, or those of them that are cached if the Hub does not answer.

    Attributes:
        name: The repository's name, and a remark if only the cache is used. For error messages.
    """

    is_local = False

    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub as hub

        self.name = self._id = name
        self._revision = revision
        describe = partial(
            hub.HfApi().model_info, name, revision=revision, timeout=hub_access.REQUEST_SECONDS
        )
        try:
            info = run_with_deadline(describe, hub_access.DEADLINE_SECONDS)
            self._commit, self._files = info.sha, {file.rfilename for file in info.siblings}
        except Exception as error:
            # Like from_pretrained(), fall back on the cache whatever the reason for the failure.
            snapshot = self._cached_snapshot()
            if snapshot is None:
                raise hub_access.error_for_user(name, error) from None
            paths = (path for path in snapshot.rglob("*") if path.is_file())
            self._files = {path.relative_to(snapshot).as_posix() for path in paths}
            self._commit = snapshot.name
            self.name = f"{name} (its cached files, since the Hub is offline or refused access)"

    def _cached_snapshot(self) -> Path | None:
        import huggingface_hub as hub

        try:
            folder = hub.snapshot_download(
                self._id, revision=self._revision, local_files_only=True, ignore_patterns="*"
            )
        except OSError:
            return None
        return Path(folder)

    def names(self) -> list[str]:
        """Returns the names of the files that are not in a subfolder."""
        return [file for file in self._files if "/" not in file]

    def has(self, file: str) -> bool:
        return file in self._files

    def fetch(self, file: str) -> str:
        """Returns the file's path in the Hub's cache, and downloads it first if it is not there."""
        import huggingface_hub as hub

        # A download by a branch's name also records the branch's commit, which offline use needs.
        # But it gives another commit's file if the branch has moved or the Hub stops answering.
        for revision in (self._revision, self._commit):
            if path := self._cached_path(file):
                return path
            try:
                path = hub.hf_hub_download(self._id, file, revision=revision)
            except Exception as error:
                raise self._download_error(file, error) from None
        return str(path)

    def _cached_path(self, file: str) -> str | None:
        import huggingface_hub as hub

        with contextlib.suppress(OSError):  # The download reports what is wrong with the cache.
            path = hub.try_to_load_from_cache(self._id, file, revision=self._commit)
            if isinstance(path, str):
                return path
        return None

    def _download_error(self, file: str, error: Exception) -> OSError:
        from huggingface_hub import constants, errors

        # huggingface_hub reports most failed requests as a file that is missing from its cache.
        if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(
            error.__cause__, Exception
        ):
            error = error.__cause__
        if hub_access.http_status(error) in (401, 403):
            return hub_access.error_for_user(self._id, error)
        is_from_disk = isinstance(error, OSError) and error.errno is not None
        return (OSError if is_from_disk else ConnectionError)(
            f"{self._id}: {file!r} could not be downloaded from {constants.ENDPOINT} into "
            f"{constants.HF_HUB_CACHE} ({hub_access.short_cause(error)})"
        )
