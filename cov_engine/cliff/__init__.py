"""CLIFF: a Faster R-CNN whose classifier is a latent diffusion into CLIP's text space."""
