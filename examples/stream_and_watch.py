"""Follow a background command's output and the files that it makes, with asyncio."""

import asyncio

from sandbank import AsyncCommand, AsyncSandbox, AsyncWatch


async def show_output(command: AsyncCommand) -> None:
    async for piece in command.output():
        print(piece.text, end="")


async def show_changes(watch: AsyncWatch) -> None:
    async for event in watch:
        print(event.kind, event.path)
        if event.path == "/workspace/done":
            return


async def main() -> None:
    async with AsyncSandbox.create() as box, box.files.watch("/workspace") as watch:
        command = await box.start(
            "mkdir out; for n in 1 2 3; do echo step $n | tee out/$n.txt; done; touch done"
        )
        await asyncio.gather(show_output(command), show_changes(watch))


asyncio.run(main())
