"""Answers the tests' requests with vLLM's offline class, LLM, in place of its server."""

import argparse
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser


def complete(llm, prompt, logprobs, **sampling):
    prompts = [{"prompt_token_ids": one} for one in (prompt if isinstance(prompt[0], list) else [prompt])]
    for request in llm.generate(prompts, SamplingParams(logprobs=logprobs, **sampling), use_tqdm=False):
        (output,) = request.outputs
        numbers = [row[token].logprob for token, row in zip(output.token_ids, output.logprobs, strict=True)]
        yield {"logprobs": {"tokens": list(output.token_ids), "token_logprobs": numbers}}


class Handler(BaseHTTPRequestHandler):
    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.reply({})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply({"choices": list(complete(self.server.llm, **request))})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    address, rest = parser.parse_known_args()
    given = vars(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(rest))
    llm = LLM(**{name: value for name, value in given.items() if f"--{name.replace('_', '-')}" in rest})
    print("LLM() is ready", flush=True)
    server = HTTPServer((address.host, address.port), Handler)
    server.llm = llm
    server.serve_forever()
