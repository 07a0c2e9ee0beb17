"""Loop nests, their dependences, fusion, tiling and the memory plan."""
