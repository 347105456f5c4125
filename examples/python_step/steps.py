"""Two steps for a camera at a gate. A step's further keys in the spec are keyword arguments."""

PERSON_METRES = 1.7


def hide_the_street(picture, share):
    """Paints over the left of the picture. It is RGB, with the shape (height, width, 3)."""
    picture[:, : int(share * picture.shape[1])] = 114
    return picture


def people_with_distance(predictions, picture, focal_length):
    """Keeps the people, and guesses how far each is. The focal length is in picture widths."""
    people = [it for it in predictions if it["label"] == "person"]
    for person in people:
        _, top, _, bottom = person["box"]
        metres = PERSON_METRES * focal_length * picture.shape[1] / max(bottom - top, 1)
        person["metres"] = round(metres, 1)
    return people
