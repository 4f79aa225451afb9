"""Image files and PDFs, written here byte by byte or by Pillow."""

import base64
import io


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"


def pdf_of(pages, size=(300, 200), catalog="", page="", trailer=""):
    """Each page is a list of lines of text, of which the first is a heading. `size` is in points.

    The last arguments are further entries of those dictionaries.
    """
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    fonts = "".join(
        f"/F{number} << /Type /Font /Subtype /Type1 /BaseFont /{name} >> "
        for number, name in enumerate(("Helvetica-Bold", "Helvetica"))
    )
    objects = [f"<< /Type /Catalog /Pages 2 0 R {catalog} >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    objects.append(f"<< /Font << {fonts}>> >>")
    for heading, *lines in pages:
        text = f"BT 30 {size[1] - 45} Td 15 TL /F0 16 Tf ({heading}) Tj T* /F1 11 Tf\n"
        text += "".join(f"({line}) '\n" for line in lines) + "ET"
        box = f"/MediaBox [0 0 {size[0]} {size[1]}] {page}"
        objects.append(f"<< /Type /Page /Parent 2 0 R {box} /Resources 3 0 R /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(text)} >>\nstream\n{text}\nendstream")
    body, offsets = "%PDF-1.4\n", []
    for number, content in enumerate(objects, 1):
        offsets.append(len(body))
        body += f"{number} 0 obj\n{content}\nendobj\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n" + "".join(f"{at:010} 00000 n \n" for at in offsets)
    trailer = f"<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>"
    return f"{body}{table}trailer\n{trailer}\nstartxref\n{len(body)}\n%%EOF\n".encode()
