"""An engine for testing the HTTP routes without Ray."""

import asyncio

from gaudi_serve.local_engine import LocalEngine


class BackgroundEngine(LocalEngine):
    """Advances by itself on the running event loop, which is what the HTTP routes need."""

    _task = None

    def submit(self, listener):
        super().submit(listener)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self):
        while True:
            self._deliver()
            self._launch()
            if self._in_flight:
                await asyncio.wrap_future(self._in_flight[0])
                self.step()
            else:
                return
