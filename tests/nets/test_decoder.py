import jax
import numpy as np

from upslope.nets.decoder import ImageDecoder, convolve_transposed


def test_the_transposed_convolution_is_jaxs_own():
    draw = np.random.default_rng(0)
    images, kernel = (np.float32(draw.normal(size=x)) for x in ((2, 3, 5, 4), (3, 3, 4, 6)))
    expected = jax.lax.conv_transpose(images, kernel, (2, 2), "SAME", precision="highest")
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(
            jax.jit(convolve_transposed)(images, kernel), expected, atol=1e-5
        )


def test_a_decoder_draws_an_image_of_any_size():
    decoder = ImageDecoder(3, (7, 10, 2))
    drawn = jax.eval_shape(
        lambda x: decoder(decoder.init(jax.random.key(0)), x), np.ones((1, 5, 3))
    )
    assert drawn.shape == (1, 5, 7, 10, 2)
