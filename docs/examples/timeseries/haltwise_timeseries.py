"""Multichannel time series of any length, cut into uneven segments where they change most."""

import torch
from pydantic import PositiveInt

import haltwise


class TimeSeries(haltwise.Modality):
    """Arrays and .npy files of shape (time, channel)."""

    suffixes = (".npy",)
    default_encoder = "timeseries_conv"

    class Options(haltwise.Options):
        mean_segment: PositiveInt = 4
        """The mean length of a segment, in frames."""

    def fit(self, sources):
        frames = torch.cat([torch.as_tensor(haltwise.read_array(source)).float() for source in sources])
        return {"mean": frames.mean(dim=0).tolist(), "scale": frames.std(dim=0).clamp(min=1e-6).tolist()}

    def restore(self, state):
        self.mean, self.scale = torch.tensor(state["mean"]), torch.tensor(state["scale"])

    def encoder_options(self):
        return {"channels": len(self.mean)}

    def read(self, source):
        values = torch.as_tensor(haltwise.read_array(source)).float()
        if values.shape[1:] != self.mean.shape or not len(values):
            raise haltwise.HaltwiseError(f"this series has shape {tuple(values.shape)}, not (time, {len(self.mean)}).")
        values = (values - self.mean) / self.scale
        cuts = values.diff(dim=0).norm(dim=1).topk((len(values) - 1) // self.options.mean_segment).indices + 1
        lengths = torch.tensor([0, *sorted(cuts.tolist()), len(values)]).diff()
        return haltwise.Sample(values, haltwise.stretches(lengths, unit="frame"))


class TimeSeriesConv(haltwise.Encoder):
    """A token for each frame, from that frame and its neighbours."""

    class Options(haltwise.Options):
        channels: int = 12  # Set by the modality.

    def __init__(self, options, dim):
        super().__init__()
        self.convolution = torch.nn.Conv1d(options.channels, dim, 3, padding=1)

    def forward(self, batch):
        return batch.tokens(self.convolution(batch.values.transpose(1, 2)).transpose(1, 2))


@haltwise.hookimpl
def register_modalities(register):
    register("timeseries", TimeSeries)


@haltwise.hookimpl
def register_encoders(register):
    register("timeseries_conv", TimeSeriesConv)
