"""The latency of a pipeline's calls, stage by stage. `cov-engine bench` times the paper's shapes and the peers."""

import statistics

from skimage import data

from cov_engine import Pipeline

with Pipeline.from_pretrained() as pipe:
    pipe.warmup("low_light")
    # Each is another picture. A repeated one would find its keys and values in the cache.
    results = [pipe(data.chelsea() // dim, "low_light") for dim in range(4, 14)]

for stage in results[0].timings:
    print(f"{stage:9}{1000 * statistics.median(result.timings[stage] for result in results):7.1f} ms")
print(f"{statistics.mean(result.tokens.size / result.passes for result in results):.1f} tokens a pass")
