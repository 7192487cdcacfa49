"""A stand-in for an SGLang worker. It speaks the formats read from SGLang 1.0.1's source; SGLang itself is never run.

It shares no code with Tercel's publisher. Its "model" counts upwards from the prompt's last token.
"""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import zmq

BLOCK = 4


def letters(tokens):
    return "".join(chr(ord("一") + token) for token in tokens)


class MockPublisher:
    """SGLang's KV event publisher. An `old` one sends events as arrays, and replays without the topic frame."""

    def __init__(self, stack, bigram=False, old=False, replay=True, port=0):
        self.bigram = bigram
        self.old = old
        self.retained = 10_000
        self.batches = []
        self.blocks = {}
        context = stack.enter_context(zmq.Context())
        context.linger = 0
        self._live = stack.enter_context(context.socket(zmq.XPUB))
        self.port = _bind(self._live, port)
        self.replay_port = None
        if replay:
            socket = context.socket(zmq.ROUTER)
            self.replay_port = _bind(socket, 0)
            stop = threading.Event()
            thread = threading.Thread(target=self._answer, args=(socket, stop))
            thread.start()
            stack.callback(thread.join)
            stack.callback(stop.set)
        self.restart(lose=True)

    def wait_for_subscriber(self):
        assert self._live.poll(60_000)

    def restart(self, lose=False):
        self.batches = []
        self.flush(lose)

    def flush(self, lose=False):
        self.blocks = {}
        self.send({"type": "AllBlocksCleared"}, lose)

    def send(self, event, lose=False):
        payload = msgspec.msgpack.encode([time.time(), [list(event.values()) if self.old else event], 0])
        self.batches.append(payload)
        if not lose:
            self._live.send_multipart([b"", (len(self.batches) - 1).to_bytes(8), payload])

    def cached(self, tokens):
        return BLOCK * sum(prefix in self.blocks for prefix in self._prefixes(tokens))

    def store(self, tokens, lose=False):
        prefixes = self._prefixes(tokens)
        known = self.cached(tokens) // BLOCK
        if not prefixes[known:]:
            return
        self.blocks |= {prefix: hash(prefix) for prefix in prefixes}
        units = list(map(list, zip(tokens, tokens[1:], strict=False))) if self.bigram else tokens  # noqa: RUF007
        event = {"type": "BlockStored", "block_hashes": [hash(prefix) for prefix in prefixes[known:]]}
        event["parent_block_hash"] = hash(prefixes[known - 1]) if known else None
        event |= {"token_ids": units[known * BLOCK : len(prefixes) * BLOCK], "block_size": BLOCK, "lora_id": None}
        self.send(event | {"medium": "GPU"}, lose)

    def evict(self, tokens):
        hashes = [self.blocks.pop(prefix) for prefix in self._prefixes(tokens)]
        self.send({"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"})

    def _prefixes(self, tokens):
        return [tuple(tokens[:end]) for end in range(BLOCK + self.bigram, len(tokens) + 1, BLOCK)]

    def _answer(self, socket, stop):
        with socket:
            while not stop.is_set():
                if not socket.poll(20):
                    continue
                peer, _, start = socket.recv_multipart()
                head = [peer, b""] if self.old else [peer, b"", b""]
                for sequence, payload in list(enumerate(self.batches))[-self.retained :]:
                    if sequence >= int.from_bytes(start):
                        socket.send_multipart([*head, sequence.to_bytes(8), payload])
                socket.send_multipart([*head, b"\xff" * 8, b""])


class MockWorker:
    def __init__(self, stack, model, info, **publishing):
        self.events = MockPublisher(stack, **publishing)
        self.requests = []
        self.fail_after = None  # tokens
        self.status = 200
        self.refusal = "the mock refuses"
        self.reports_hits = True
        where = {"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": self.events.port, "topic": ""}
        where |= {"block_size": BLOCK, "dp_size": 1, "replay_endpoint_port_base": self.events.replay_port}
        self.info = {"model_path": str(model), "tokenizer_path": str(model), "served_model_name": str(model)}
        self.info |= {"max_req_len": 4095, "max_total_num_tokens": 8192, "page_size": BLOCK, "kv_events": where}
        self.info |= {"speculative_algorithm": None, "incremental_streaming_output": False} | info
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        server.worker = self
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        stack.callback(server.shutdown)

    def chunks(self, body):
        """Stream the reply, two tokens at a time."""
        prompt = body["input_ids"]
        count = body["sampling_params"]["max_new_tokens"]
        cached = self.events.cached(prompt[:-1]) * self.reports_hits
        self.events.store(prompt)
        output = [(prompt[-1] + 1 + index) % 96 for index in range(count)]
        for sent in range(0, count, 2):
            if sent == self.fail_after:
                return
            tokens = output[sent if self.info["incremental_streaming_output"] else 0 : sent + 2]
            finish = {"type": "length", "length": count} if sent + 2 >= count else None
            meta = {"id": body["rid"], "finish_reason": finish, "cached_tokens": cached}
            if body.get("return_logprob"):
                meta["output_token_logprobs"] = [[-token / 8, token, None] for token in tokens]
                meta["output_top_logprobs"] = [[[-token / 8, token, None]] for token in tokens]
            yield json.dumps({"text": letters(tokens), "output_ids": tokens, "meta_info": meta})
        yield "[DONE]"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(200, json.dumps(self.server.worker.info) if self.path == "/server_info" else "")

    def do_POST(self):
        worker = self.server.worker
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        worker.requests.append(body)
        if self.path != "/generate" or worker.status != 200:
            self._reply(worker.status, json.dumps({"error": {"message": worker.refusal}}))
        else:
            self._reply(200, "".join(f"data: {chunk}\n\n" for chunk in worker.chunks(body)))

    def _reply(self, status, text):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def _bind(socket, port):
    socket.bind(f"tcp://127.0.0.1:{port}")
    return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
