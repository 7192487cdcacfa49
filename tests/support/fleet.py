"""A real `tercel route` on a free loopback port, and helpers for tests of several processes."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import Server, serve, wait_for

EVENTS = ("--kv-events-config", '{"publisher": "zmq", "endpoint": "tcp://127.0.0.1:0"}')


@contextlib.contextmanager
def route(urls, *flags, wait=True, api_key=None):
    """Yield a `Server`. With `wait`, only once it follows the caches of all these workers."""
    command = [sys.executable, "-m", "tercel", "route", "--worker-urls", ",".join(urls), "--port", "0"]
    env = os.environ | ({"TERCEL_API_KEY": api_key} if api_key else {})
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        log_file = Path(log.name)
        process = subprocess.Popen([*command, *map(str, flags)], stdout=log, stderr=log, env=env)

        def logged(pattern):
            assert process.poll() is None, f"the router exited:\n{log_file.read_text()}"
            return re.search(pattern, log_file.read_text())

        try:
            url = wait_for(lambda: logged(r"Routing at (\S+)\n"), "the router to listen", timeout=600)[1]
            headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                router = Server(url, process, http, log_file)
                if wait:
                    wait_for(lambda: logged("Ready at"), "a worker", timeout=600)
                    wait_until_followed(router, *urls)
                yield router
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def serve_all(*flag_lists, **options):
    """Start one server for each list of flags, all at once."""
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(len(flag_lists)) as pool:
            servers = list(pool.map(lambda flags: stack.enter_context(serve(*flags, **options)), flag_lists))
        yield servers


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_ended(processes):
    """Wait for `psutil` processes to end. Their parent may be gone, so a zombie counts as ended."""

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(has_ended, processes)), "every process to end")


def described(router, url):
    return next(worker for worker in router.http.get("/workers").json()["workers"] if worker["url"] == url)


def cache_of(router, url, rank=0):
    caches = described(router, url)["caches"]
    return caches[rank] if caches else {"state": None, "blocks": None}


def wait_until_followed(router, *urls):
    def is_followed(url):
        worker = described(router, url)
        return worker["ready"] and all(cache["state"] != "syncing" for cache in worker["caches"])

    wait_for(lambda: all(map(is_followed, urls)) and router.http.get("/health").is_success, "the workers", timeout=300)


def router_metric(router, name, **labels):
    """The sum of the series that have these labels."""
    families = text_string_to_metric_families(router.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"tercel:router_{name}"]
    assert samples, f"there is no metric {name}"
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
