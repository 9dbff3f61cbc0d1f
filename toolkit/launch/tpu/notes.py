"""What was asked of a pod, kept on this machine so that one that is preempted can be made anew."""

from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from pydantic import TypeAdapter, ValidationError

from toolkit.launch.tpu.gcloud import Gcloud
from toolkit.storage import local_cache


@dataclass(frozen=True)
class Order:
    """The fields are named after the flags of `gcloud compute tpus queued-resources create`."""

    node_id: str
    accelerator_type: str
    runtime_version: str
    reserved: bool = False
    spot: bool = False
    valid_after_time: str | None = None
    valid_until_time: str | None = None
    service_account: str | None = None
    startup_script: str | None = None


@dataclass
class Notes:
    order: Order | None = None
    mounts: list[str] = field(default_factory=list)


_FORMAT = TypeAdapter(Notes)


def read_notes(gcloud: Gcloud, name: str) -> Notes:
    try:
        return _FORMAT.validate_json(_path(gcloud, name).read_bytes())
    except (FileNotFoundError, ValidationError):
        return Notes()


def write_notes(gcloud: Gcloud, name: str, notes: Notes) -> None:
    if not gcloud.dry_run:
        (path := _path(gcloud, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_FORMAT.dump_json(notes, indent=1))


def _path(gcloud: Gcloud, name: str) -> Path:
    return local_cache() / "tpu" / quote(f"{gcloud.project}+{gcloud.zone}+{name}.json", safe="+")
