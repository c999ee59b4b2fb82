#!/usr/bin/env python3
"""Time whole jobs of pretrained models on the CPU, with their libraries' default settings, against eager.

A job is a list of requests of different lengths. Once Fatwood has settled, the two engines take each
request in turn, so that a busy machine slows both alike.
"""

import argparse
import statistics
import time

import numpy as np
import transformers

import fatwood

SENTENCES = [
    "The stove was cold.",
    "She split the dry pine into thin sticks and laid them crosswise over the embers.",
    "Resin burns even when the wood is wet, which is why people carry it on long walks.",
    "By noon the snow had covered the path, the fence and most of the woodpile behind the shed.",
    "Nobody knew who had left the axe outside.",
    "A good fire needs three things, and the one that beginners forget is air.",
    "The old stumps at the edge of the clearing are hard, heavy and smell of turpentine.",
]


def text(first, count):
    return " ".join(SENTENCES[(first + n) % len(SENTENCES)] for n in range(count))


def whisper(compile):
    """The pipeline searches with five beams. The sound is noise, so each reply is given its length."""
    pipeline = compile(
        transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    )
    noise = np.random.default_rng(0)

    def request(seconds):
        sound = noise.normal(0, 0.05, 16_000 * seconds).astype(np.float32)
        settings = {"language": "en", "min_new_tokens": 3 * seconds, "max_new_tokens": 3 * seconds}
        return lambda: pipeline(sound, generate_kwargs=dict(settings))["text"]

    return [request(seconds) for seconds in (4, 11, 7)]


def t5_beams(compile):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = compile(transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"))

    def request(source):
        inputs = tokenizer(f"translate English to German: {source}", return_tensors="pt")
        return lambda: model.generate(**inputs, num_beams=4, max_new_tokens=100).tolist()

    return [request(text(first, count)) for first, count in ((1, 1), (2, 3), (5, 2), (0, 1))]


def sentences(compile):
    """Single queries, and corpora that take several batches."""
    from sentence_transformers import SentenceTransformer

    model = compile(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"))

    def request(count, longest):
        texts = [text(n, 1 + n * 5 % longest) for n in range(1, 1 + count)]
        return lambda: model.encode(texts)

    return [request(*sizes) for sizes in ((1, 1), (100, 3), (1, 4), (40, 8), (8, 2))]


JOBS = {job.__name__: job for job in (whisper, t5_beams, sentences)}


def is_alike(found, expected):
    return np.allclose(found, expected, atol=1e-5) if isinstance(found, np.ndarray) else found == expected


def seconds_of(request):
    start = time.perf_counter()
    request()
    return time.perf_counter() - start


def measure(job, rounds):
    """For each engine, the seconds that the whole job takes in each round."""
    pairs = list(zip(job(lambda model: model), job(fatwood.compile), strict=True))
    expected = [eager() for eager, _ in pairs]
    for _ in range(2):
        if not all(
            is_alike(compiled(), wanted) for (_, compiled), wanted in zip(pairs, expected, strict=True)
        ):
            raise SystemExit(f"{job.__name__}: the results differ from eager's")
    return np.array([[[seconds_of(run) for run in pair] for pair in pairs] for _ in range(rounds)]).sum(1).T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for name in args.jobs:
        eager, compiled = map(statistics.median, measure(JOBS[name], args.rounds))
        print(
            f"{name:10} eager {eager:.3f} s, Fatwood {compiled:.3f} s, speed-up {eager / compiled:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
