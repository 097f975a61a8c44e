import torch
from torch.nn.utils.rnn import pad_sequence

from lightning_gradkit.batches.forecasts import without_spare_padding


def collated(histories, horizons):
    def padded(lengths, *shape):
        return pad_sequence([torch.ones(length, *shape) for length in lengths], batch_first=True)

    inputs = {"target_scale": torch.ones(len(horizons), 2)}
    for side, lengths in (("encoder", histories), ("decoder", horizons)):
        inputs |= {f"{side}_cat": padded(lengths, 1), f"{side}_cont": padded(lengths, 3)}
        inputs |= {f"{side}_target": [padded(lengths), padded(lengths)], f"{side}_lengths": torch.tensor(lengths)}
    return inputs, ([padded(horizons), padded(horizons)], padded(horizons))


def test_a_chunk_is_padded_to_its_own_longest_row():
    inputs, ((first, second), weights) = collated([3, 4, 6], [1, 1, 2])
    inputs = {
        key: [each[:2] for each in value] if isinstance(value, list) else value[:2] for key, value in inputs.items()
    }
    chunk = inputs, ([first[:2], second[:2]], weights[:2])
    torch.testing.assert_close(without_spare_padding(chunk), collated([3, 4], [1, 1]))


def test_other_batches_keep_their_padding():
    chunk = {"encoder_cont": torch.ones(2, 5), "encoder_lengths": torch.tensor([1, 2])}, torch.ones(2, 5)
    assert without_spare_padding(chunk) is chunk
