from torch import nn

from clipmill.extending import Decoder, DecoderSizes


class GruDecoder(Decoder):
    def __init__(self, sizes: DecoderSizes, hidden: int = 256):
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.embedding_width or hidden)
        self.first = nn.Linear(sizes.image_width, hidden)
        self.gru = nn.GRU(self.embedding.embedding_dim, hidden, batch_first=True)
        self.head = nn.Linear(hidden, sizes.vocabulary)

    def forward(self, tokens, image):
        return self.gru(self.embedding(tokens), self.first(image.mean(1))[None])[0]
