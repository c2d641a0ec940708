"""`trainvitals grafana push`."""

import contextlib
from collections.abc import Iterator
from http import HTTPStatus
from urllib.parse import urljoin, urlsplit

import requests
from grafana_client import GrafanaApi
from grafana_client.client import GrafanaException

from trainvitals_daemon.deployment.files import dashboards
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.sinks.grafana import Access
from trainvitals_daemon.text import printable

_TIMEOUT_SECONDS = 30
_MAX_MESSAGE = 200
_CONFLICTS = (HTTPStatus.CONFLICT, HTTPStatus.PRECONDITION_FAILED)
_NOT_GRAFANA = "is that Grafana's own address, with its sub-path if it has one?"
_ADVICE: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "the token is wrong or has expired",
    HTTPStatus.FORBIDDEN: "the service account needs the Editor role",
    HTTPStatus.NOT_FOUND: _NOT_GRAFANA,
    **dict.fromkeys(_CONFLICTS, "something else has that title or is being saved; rename it or push again"),
}


def push(access: Access, folder: str) -> Iterator[str]:
    """Makes the folder if need be, and replaces our dashboards. Yields a line for each."""
    if not (folder := folder.strip()):
        raise UserError("--folder needs a title")
    address = urlsplit(access.url)
    prefix = f"{address.path}/".lstrip("/")
    api = GrafanaApi(access.token, address.netloc, None, prefix, address.scheme, timeout=_TIMEOUT_SECONDS)
    # A redirect turns a POST into a GET, which would look like success.
    api.client.s.max_redirects = 0
    with _explained(access, f"find or make the folder {folder!r}"):
        uid = _folder_uid(api, folder)
    for dashboard in dashboards():
        with _explained(access, f"save {dashboard['title']!r}"):
            request = {"dashboard": dashboard, "folderUid": uid, "overwrite": True, "message": "trainvitals"}
            link = urljoin(access.url, api.dashboard.update_dashboard(request)["url"])
        yield f"{dashboard['title']}: {printable(link)}"


def _folder_uid(api: GrafanaApi, title: str) -> str:
    def find() -> str:
        # Grafana takes titles that differ in case for the same.
        same = (it["uid"] for it in api.folder.get_all_folders() if it["title"].lower() == title.lower())
        return next(same, "")

    try:
        return find() or str(api.folder.create_folder(title)["uid"])
    except GrafanaException as error:
        # Another push may have made it just now.
        if error.status_code in _CONFLICTS and (uid := find()):
            return uid
        raise


@contextlib.contextmanager
def _explained(access: Access, task: str) -> Iterator[None]:
    try:
        yield
    except GrafanaException as error:
        said = error.response.get("message") if isinstance(error.response, dict) else None
        words = printable(str(said).replace(access.token, "TOKEN"))[:_MAX_MESSAGE] if said else ""
        reason = "; ".join(filter(None, (f"HTTP {error.status_code}", words, _ADVICE.get(error.status_code))))
    except requests.TooManyRedirects:
        reason = "it redirects; give the address that it leads to"
    except requests.exceptions.SSLError:
        reason = "TLS failed; for a private authority, set REQUESTS_CA_BUNDLE"
    except requests.Timeout:
        reason = f"no answer in {_TIMEOUT_SECONDS} s"
    except requests.ConnectionError:
        reason = "no connection"
    except (requests.RequestException, LookupError, TypeError, ValueError, AttributeError):
        reason = f"the answer is not from Grafana's API; {_NOT_GRAFANA}"
    else:
        return
    raise UserError(f"cannot {task} at {access.url}: {reason}")
