"""A model repository on the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token, is_offline_mode
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from toolkit.console import console
from toolkit.errors import InputError, RunError, ToolkitError
from toolkit.release.files import Files
from toolkit.runs.patience import describe

_ANSWER_SECONDS = 15
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
# Left by an earlier push, any of these could be loaded in place of the new files.
_MODEL_FILE = re.compile(
    r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(config|adapter_config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|tokenizer\.model|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)


class HubUnreachable(RunError):
    """This machine has no way to the Hub, which says nothing about the token or the repository."""


@dataclass(frozen=True)
class Repository:
    name: str
    private: bool
    place: str

    def check(self) -> str:
        """Make sure that a push would be allowed, without changing anything. Returns the name with its owner."""
        try:
            validate_repo_id(self.name)
        except HFValidationError as error:
            remedy = "Write it as owner/name, with letters, digits, `-`, `_` and `.`."
            raise InputError(self.place, f"{self.name!r} cannot name a repository.", remedy) from error
        if is_offline_mode():
            raise HubUnreachable(self.place, "HF_HUB_OFFLINE is set.", "Push from a machine with a network.")
        with self._explaining():
            found = self._find(self.name)  # First, since no other request can be given a time limit.
            if get_token() is None:
                raise InputError(self.place, "this machine has no Hub token.", _LOG_IN)
            account = HfApi().whoami()
            name = self.name if "/" in self.name else f"{account['name']}/{self.name}"
            found = found if name == self.name else self._find(name)
            if found is not None:
                HfApi().auth_check(name, write=True)
                self._check_visibility(name, found)
            elif obstacle := _obstacle(account, name.partition("/")[0]):
                raise InputError(self.place, f"{name} cannot be created: {obstacle}.", f"Check the name. {_LOG_IN}")
        return name

    def push(self, files: Files, message: str) -> str:
        """One commit, so the repository never shows a part of the model. What has arrived is not sent again."""
        if not console.is_terminal:
            disable_progress_bars()
        with self._explaining():
            url = HfApi().create_repo(self.name, private=self.private, exist_ok=True)
            if found := self._find(self.name):
                self._check_visibility(self.name, found)
            present = {file.rfilename for file in found.siblings or ()} if found else set()
            stale = filter(_MODEL_FILE.fullmatch, present - files.keys())
            additions = [CommitOperationAdd(name, path) for name, path in files.items()]
            removals = [CommitOperationDelete(name) for name in sorted(stale)]
            HfApi().create_commit(self.name, [*removals, *additions], commit_message=message)
        return str(url)

    def _find(self, name: str) -> ModelInfo | None:
        try:
            return HfApi().model_info(name, timeout=_ANSWER_SECONDS)
        except HfHubHTTPError as error:
            if isinstance(error, RepositoryNotFoundError) or error.response.status_code in (401, 404):
                return None
            raise
        except Exception as error:  # A refused connection, a name that does not resolve, a proxy, a timeout.
            cause = f"the Hub cannot be reached: {describe(error)}"
            raise HubUnreachable(self.place, cause, "Push from a machine with a network.") from error

    def _check_visibility(self, name: str, found: ModelInfo) -> None:
        """Changing it would also show, or hide, all that the repository has ever held."""
        if bool(found.private) != self.private:
            now, wanted = ("public", "private") if self.private else ("private", "public")
            change = "add --public" if self.private else "leave out --public"
            if self.place.startswith("hub"):
                change = f"set hub.private to {str(not self.private).lower()}"
            raise InputError(
                self.place,
                f"{name} exists and is {now}, and the model is to be {wanted}.",
                f"Choose another repository, make this one {wanted} in its settings on the Hub, or {change}.",
            )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ToolkitError:
            raise
        except Exception as error:  # The client's HTTP, LFS and Xet layers each have their own.
            reason = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
            status = reason.response.status_code if isinstance(reason, HfHubHTTPError) else None
            said = getattr(reason, "server_message", None)
            detail = describe(Exception(said) if said else reason).rstrip(".")
            if status in (401, 403):
                cause = f"the Hub does not let this machine's token write to {self.name}: {detail}."
                raise InputError(self.place, cause, _LOG_IN) from error
            raise RunError(
                self.place,
                f"the Hub failed to answer for {self.name}: {detail}.",
                "Run the same command again; files that have arrived are not sent twice.",
            ) from error


def _obstacle(account: dict[str, Any], owner: str) -> str | None:
    """Why the token cannot create a repository of `owner`, as far as the account's description tells."""
    token = account.get("auth", {}).get("accessToken", {})
    roles = {each["name"].lower(): each.get("roleInOrg") for each in [*account.get("orgs", ()), account]}
    if token.get("role") == "read":
        return "the token may only read"
    if roles.get(owner.lower(), "read") == "read":
        return f"the token is that of {account['name']}, who may not write to {owner}"
    if scopes := token.get("fineGrained"):
        granted = [each["entity"].get("name", "") for each in scopes["scoped"] if "repo.write" in each["permissions"]]
        if owner.lower() not in map(str.lower, granted):
            return f"the token lacks write access to the repositories of {owner}"
    return None
