"""Its constant is on whichever device is the default while it is imported."""

import torch

TABLE = torch.zeros(8)
