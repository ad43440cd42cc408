"""Writes HDF5 files of one contiguous data set, which can be memory-mapped."""

import io

from .npy import NpyEncoder


class Hdf5Encoder(NpyEncoder):
    """h5py makes only what precedes the pixels, since it needs the number of frames first."""

    module = "h5py"

    def _write_header(self) -> None:
        import h5py

        # HDF5 gives an empty data set no place, and the count is still 0 at the start.
        header, shape = io.BytesIO(), tuple(max(1, size) for size in self._shape())
        inner = "SYX" if self._is_color and len(self._frame_shape) > 2 else "YX"
        outer = "T" * (not self._is_image) + "Z" * (len(self._frame_shape) - len(inner))
        # All the metadata fit the first block, so the pixels start at one offset for any length.
        with h5py.File(header, "w", meta_block_size=2**13) as file:
            data = file.create_dataset("frames", shape, self._descr)
            data.attrs["DIMENSION_LABELS"] = list(outer + inner)
            data[(0,) * len(shape)] = 0  # which gives the pixels their place
            offset = data.id.get_offset()
        self._output.write(header.getvalue()[:offset])


ENCODER = Hdf5Encoder
