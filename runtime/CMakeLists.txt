include(image.cmake)
