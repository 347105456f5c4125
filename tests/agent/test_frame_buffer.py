import asyncio

from edgefleet_agent.api.frame_buffer import LEAST_BYTES, FrameBuffer


def test_a_frame_is_never_overwritten_while_any_part_of_it_is_held():
    async def story():
        frames = FrameBuffer()
        first = frames.lend(LEAST_BYTES)
        memory, part = first.obj, first[10:20]
        del first
        assert frames.lend(LEAST_BYTES) is None
        del part
        assert frames.lend(LEAST_BYTES).obj is memory
        assert len(frames.lend(2 * LEAST_BYTES)) == 2 * LEAST_BYTES

    asyncio.run(story())
