"""A trace of one call, for https://ui.perfetto.dev. `cov-engine profile` adds each kernel's roofline."""

import torch
from skimage import data

from cov_engine import Pipeline

with Pipeline.from_pretrained() as pipe:
    pipe.warmup("low_light")
    with torch.profiler.profile() as profile:
        pipe(data.chelsea() // 6, "low_light")

profile.export_chrome_trace("trace.json")
print(profile.key_averages().table(sort_by="cpu_time_total", row_limit=8))
