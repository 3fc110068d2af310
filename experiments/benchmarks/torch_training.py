"""The peer of training.py: `nn.Transformer` with the config and tokenizer of a run folder. Prints its tokens/s.

It has batches of like length, fused Adam, fused attention where PyTorch has it, and logits for real tokens only.
"""

import gzip
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import sentencepiece
import torch
from torch import Tensor, nn

PAD, START, END = 0, 2, 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Batch = tuple[Tensor | None, Tensor]


class Model(nn.Module):
    def __init__(self, sizes: dict[str, Any]) -> None:
        super().__init__()
        width, depth = sizes["d_model"], sizes["decoder_layers"]
        self.tokens, self.positions = nn.Embedding(sizes["vocab_size"], width), nn.Embedding(256, width)
        nn.init.normal_(self.tokens.weight, std=width**-0.5)
        self.dropout = nn.Dropout(sizes["dropout"])
        layer = {"dim_feedforward": sizes["d_ff"], "dropout": sizes["dropout"], "batch_first": True}
        layer |= {"d_model": width, "nhead": sizes["num_heads"], "norm_first": sizes["norm_placement"] == "pre"}
        if sizes["encoder_layers"]:
            self.body = nn.Transformer(num_encoder_layers=sizes["encoder_layers"], num_decoder_layers=depth, **layer)
        else:
            self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(**layer), depth, nn.LayerNorm(width))

    def embed(self, ids: Tensor) -> Tensor:
        return self.dropout(self.tokens(ids) * self.tokens.embedding_dim**0.5 + self.positions.weight[: ids.shape[1]])

    def forward(self, source: Tensor | None, target: Tensor) -> Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1], device=DEVICE)
        if source is None:
            return self.body(self.embed(target), causal, is_causal=True)
        padding = {"src_key_padding_mask": source == PAD, "memory_key_padding_mask": source == PAD}
        return self.body(self.embed(source), self.embed(target), tgt_mask=causal, tgt_is_causal=True, **padding)


def padded(rows: list[list[int]]) -> Tensor:
    return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(DEVICE)


def batches(data: dict[str, Any], tokenizer: Any, tokens: int) -> list[Batch]:
    if data["train_text"]:
        ids, length = tokenizer.encode(Path(data["train_text"]).read_text()), data["max_length"]
        rows = torch.tensor(ids).unfold(0, length + 1, length).to(DEVICE)
        return [(None, batch) for batch in rows.split(tokens // length)[:-1]]
    sides = (
        gzip.decompress(Path(data[f"train_{side}"]).read_bytes()).decode().split("\n")[:-1]
        for side in ("source", "target")
    )
    pairs = sorted(zip(*map(tokenizer.encode, sides), strict=True), key=lambda pair: (len(pair[1]), len(pair[0])))
    groups: list[list[Any]] = [[]]
    for source, target in pairs:
        if (len(groups[-1]) + 1) * (len(target) + 1) > tokens:
            groups.append([])
        groups[-1].append(([*source, END], [START, *target, END]))
    return [(padded([source for source, _ in group]), padded([target for _, target in group])) for group in groups[:-1]]


def main(workdir: str, warm_up: str, steps: str, mode: str) -> None:
    config = json.loads(Path(workdir, "config.json").read_text())
    data = batches(
        config["data"],
        sentencepiece.SentencePieceProcessor(f"{workdir}/tokenizer.model"),
        config["train"]["batch_tokens"],
    )
    random.Random(0).shuffle(data)
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("high")  # As XLA does on a GPU.
    model = Model(config["model"]).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(hidden @ model.tokens.weight.T, labels, label_smoothing=0.1)

    forward, loss = (torch.compile(f, dynamic=True) if mode == "compiled" else f for f in (model, loss))
    timed = []
    for source, target in data[: int(warm_up) + int(steps)]:
        began, real = time.perf_counter(), target[:, 1:] != PAD
        value = loss(forward(source, target[:, :-1].contiguous())[real], target[:, 1:][real])
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        value.item()  # Waits for the device.
        timed.append((int(real.sum()), time.perf_counter() - began))
    typical = sorted(seconds for _, seconds in timed)[len(timed) // 2]
    kept = [step for step in timed[int(warm_up) :] if step[1] < 3 * typical]  # A recompilation is not held against it.
    print(sum(tokens for tokens, _ in kept) / sum(seconds for _, seconds in kept))


if __name__ == "__main__":
    main(*sys.argv[1:])
