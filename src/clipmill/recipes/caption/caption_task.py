"""A captioner's loss on reference captions, and the scores of the captions that it writes."""

from dataclasses import dataclass
from typing import cast

import torch
import xxhash
from torch import Tensor

from clipmill.contracts import Batch
from clipmill.evaluation.encoder import MAX_CHARACTERS, Encoder, Note
from clipmill.evaluation.metrics import Scores
from clipmill.evaluation.task import CaptionedTask
from clipmill.losses.token_loss import token_losses, usual_chunk
from clipmill.recipes.caption.beam_search import longest_caption
from clipmill.recipes.caption.caption_metrics import caption_scores
from clipmill.recipes.caption.captioner import Captioner
from clipmill.recipes.caption.options import CaptionOptions
from clipmill.recipes.caption.tokenizers import PADDING, RowTokenizer, teacher_forcing
from clipmill.sources.records import Record

CAPTION_SCORES = ("loss", "cider", "bleu4", "exact_match")
_SUMS = 2  # a record's row has its summed loss, its count of tokens, and then the tokens that the model wrote


@dataclass(frozen=True)
class CaptionTask(CaptionedTask):
    """Records with the same picture are one picture, with the references of them all."""

    options: CaptionOptions

    @property
    def main_metric(self) -> str:
        return "cider"

    def describe(self) -> str:
        return f"captions on {self._extent}"

    def _score(self, encoder: Encoder) -> Scores:
        model, tokenizer = _parts_of(encoder)
        device, chunk = encoder.world.device, self.options.caption_loss_chunk_size or usual_chunk(tokenizer.inner.size)
        search, width = model.search(self.options), longest_caption(self.options, model.context_length)

        def rows_of(batch: Batch, shown: Tensor, notes: list[Note]) -> Tensor:
            vectors = model.encode_image(batch["images"])
            written = torch.tensor([row + [PADDING] * (width - len(row)) for row in search(vectors)], device=device)
            sums = _summed_losses(encoder, vectors, shown, [references for _, references in notes], chunk)
            return torch.cat([sums, written[shown].double()], dim=1)

        no_rows = torch.zeros(0, _SUMS + width, dtype=torch.float64, device=device)
        rows, notes = encoder.rows_of_images(self.name, self.data.source, self._note, rows_of, no_rows, self.data.count)
        loss, tokens = rows[:, :_SUMS].sum(0).tolist()

        def text_scores() -> dict[str, float]:
            written: dict[str, str] = {}
            references: dict[str, list[str]] = {}
            for row, (picture, own) in zip(rows[:, _SUMS:].long().cpu(), notes, strict=True):
                if picture not in written:
                    written[picture] = tokenizer.decode(row[row != PADDING].tolist())
                references.setdefault(picture, []).extend(own)
            return caption_scores(list(written.values()), list(references.values()))

        return {"loss": loss / tokens, **encoder.world.on_main(text_scores)}

    def _note(self, record: Record) -> Note:
        captions = [caption[:MAX_CHARACTERS] for caption in self.data.captions.all_of(record)]
        return xxhash.xxh3_128_hexdigest(record.image), captions


def _parts_of(encoder: Encoder) -> tuple[Captioner, RowTokenizer]:
    return cast(Captioner, encoder.model), cast(RowTokenizer, encoder.built.tokenizer)


def _summed_losses(encoder: Encoder, vectors: Tensor, shown: Tensor, references: list[list[str]], chunk: int) -> Tensor:
    """For each record, the unsmoothed cross-entropy of all its references, and their number of tokens."""
    model, tokenizer = _parts_of(encoder)
    decoder, device = model.text_decoder, vectors.device
    texts = [text for own in references for text in own]
    owners = torch.tensor([record for record, own in enumerate(references) for _ in own], device=device)
    sums = torch.zeros(len(references), _SUMS, dtype=torch.float64, device=device)
    for top in range(0, len(texts), encoder.batch_size):
        part = slice(top, top + encoder.batch_size)
        batch = {name: tensor.to(device) for name, tensor in teacher_forcing(tokenizer(texts[part])).items()}
        states = decoder(batch["inputs"], vectors[shown[owners[part]]]).flatten(0, 1)[batch["places"]]
        losses = token_losses(decoder.head, states, batch["targets"], chunk).double()
        records = owners[part][batch["places"] // batch["inputs"].shape[1]]
        sums.index_add_(0, records, torch.stack([losses, torch.ones_like(losses)], dim=1))
    return sums
