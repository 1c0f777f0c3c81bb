"""One pipeline behind a web service. Requests that arrive together share batches.

pip install fastapi uvicorn
uvicorn examples.web_service:app
curl --data-binary @dark.jpg http://127.0.0.1:8000/low_light --output bright.png
"""

import asyncio
import io
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request, Response

from cov_engine import Pipeline

MOST_BYTES = 30_000_000


@asynccontextmanager
async def lifespan(app):
    with Pipeline.from_pretrained() as app.state.pipe:
        app.state.pipe.warmup()
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/{task}")
async def answer(task: str, request: Request):
    photo = bytearray()
    async for part in request.stream():
        photo += part
        if len(photo) > MOST_BYTES:
            raise HTTPException(413, f"a picture may have {MOST_BYTES} bytes")
    try:
        # Always bytes: a string from a stranger would be taken for a path on this machine.
        result = await app.state.pipe.call_async(photo, task)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    await asyncio.to_thread(result.image.save, png := io.BytesIO(), "PNG", compress_level=1)
    return Response(png.getvalue(), media_type="image/png")
