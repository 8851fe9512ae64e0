"""An LSTM that looks at the picture anew for each word. It is also the example of a decoder that plugs in."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from clipmill.models.captioning.parts import Decoder, DecoderSizes, State


class AttentionLSTM(Decoder):
    def __init__(self, sizes: DecoderSizes, width: PositiveInt | None = None) -> None:
        super().__init__()
        width = width or sizes.width
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.embedding_width or width)
        self.values = nn.Sequential(nn.LayerNorm(sizes.image_width), nn.Linear(sizes.image_width, width))
        self.keys, self.query = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.relevance = nn.Linear(width, 1, bias=False)
        self.first = nn.Linear(width, 2 * width)
        self.cell = nn.LSTMCell(self.embedding.embedding_dim + width, width)
        self.head = nn.Linear(2 * width, sizes.vocabulary)

    def forward(self, tokens: Tensor, image: Tensor) -> Tensor:
        picture, states = self.read(image), []
        cache: State = {}
        for column in tokens.unbind(1):
            state, cache = self.step(column, picture, cache)
            states.append(state)
        return torch.stack(states, dim=1)

    def read(self, image: Tensor) -> State:
        values = self.values(image)
        return {"values": values, "keys": self.keys(values)}

    def step(self, tokens: Tensor, picture: State, cache: State) -> tuple[Tensor, State]:
        if cache:
            hidden, memory = cache["hidden"], cache["memory"]
        else:
            hidden, memory = self.first(picture["values"].mean(1)).tanh().chunk(2, dim=1)
        attention = self.relevance((picture["keys"] + self.query(hidden)[:, None]).tanh()).softmax(1)
        seen = (attention * picture["values"]).sum(1)
        hidden, memory = self.cell(torch.cat([self.embedding(tokens), seen], dim=1), (hidden, memory))
        return torch.cat([hidden, seen], dim=1), {"hidden": hidden, "memory": memory}
