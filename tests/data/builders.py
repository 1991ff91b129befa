"""Small studies with known values, and ways to store an image again."""

import zipfile

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from analysis.grid import Grid
from analysis.prepared import SEQUENCES
from cspca.data.manifest import Case
from cspca.data.preparation import Preparation
from cspca.data.sources import Source

SMALL = Preparation(spacing_mm=(3, 1, 1), field=(16, 48, 48))
CENTRE = np.array([31.0, -18.0, 47.0])
LESION_CENTRE = CENTRE + np.array([-7.0, 6.0, 2.0])
PROSTATEX_CONTRAST = [-0.132, 0.362, -0.229]
_RAMPS = {"t2w": (400, (3, 1, 2)), "hbv": (90, (-0.5, 0.2, -0.3)), "adc": (1300, (6, 3, 4))}


def grid_around(centre=CENTRE, size=(64, 60, 18), spacing=(1, 1, 3), degrees=(17, -4, 6)):
    direction = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    origin = centre - direction @ (np.subtract(size, 1) / 2 * spacing)
    return Grid(size, tuple(map(float, spacing)), tuple(origin.tolist()), tuple(direction.ravel().tolist()))


def positions(grid):
    return grid.to_lps(np.moveaxis(np.indices(grid.shape), 0, -1))


def ramp(sequence, grid):
    """Signal that is linear in position, so that its value is known on any grid."""
    level, slope = _RAMPS[sequence]
    return (level + (positions(grid) - CENTRE) @ slope).astype(np.float32)


def ball(grid, centre, radius_mm):
    return (np.linalg.norm(positions(grid) - centre, axis=-1) <= radius_mm).astype(np.uint8)


def study_images(grid=None, diffusion=None):
    """An oblique, off-centre study whose diffusion has its own coarser grid."""
    grid = grid or grid_around(CENTRE + np.array([2.3, -1.2, 0.7]))
    diffusion = diffusion or grid_around(size=(40, 44, 18), spacing=(2, 2, 3.6), degrees=(12, 0, 0))
    return {
        "t2w": grid.image(ramp("t2w", grid)),
        "hbv": diffusion.image(ramp("hbv", diffusion)),
        "adc": diffusion.image(ramp("adc", diffusion)),
        "gland": grid.image(ball(grid, CENTRE, 16)),
        "lesion": grid.image(ball(grid, LESION_CENTRE, 5)),
    }


def saved_case(folder, images, suffix=".nii", case_id="a", **fields):
    folder.mkdir(parents=True, exist_ok=True)
    sources = {name: Source(folder / f"{case_id}_{name}{suffix}") for name in images}
    for name, image in images.items():
        sitk.WriteImage(image, sources[name].path)
    return Case(case_id, **sources, **fields)


def with_values(image, change):
    return Grid.of(image).image(change(sitk.GetArrayFromImage(image)))


def stored_as(image, order, flips):
    """The same anatomy with its axes permuted and flipped."""
    return sitk.Flip(sitk.PermuteAxes(image, list(order)), list(flips))


def save_nifti(path, array, lps_affine):
    """Without ITK, which would refuse or mend a faulty affine."""
    nib.save(nib.Nifti1Image(array.T, np.diag([-1, -1, 1, 1]) @ lps_affine), path)
    return path


def centroid(mask, grid):
    return grid.to_lps(np.argwhere(mask).mean(axis=0))


def assert_same_grid(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found.affine, expected.affine, atol=1e-3)


def assert_same_study(found, expected):
    assert_same_grid(found.grid, expected.grid)
    for name in ("inside", "gland", "lesion"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), err_msg=name)
    for name, values in expected.signal.items():
        np.testing.assert_allclose(found.signal[name], values, atol=2e-4 * values.max(), err_msg=name)


def lesion_contrast(study):
    """T2W, HBV and ADC against the 5 mm ring inside the gland, by SciPy alone."""
    lesion = study.lesion > 0
    ring = (ndimage.distance_transform_edt(~lesion, study.grid.voxel_mm) <= 5) & ~lesion & study.gland
    return [study.signal[name][lesion].mean() / study.signal[name][ring].mean() - 1 for name in SEQUENCES]


def zipped(folder, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
    return path
