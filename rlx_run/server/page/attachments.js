// The pictures of the unsent message: pasting and dropping them, and their thumbnails.

import { drawPicture, forget, keep } from "./pictures.js";
import { element } from "./transcript.js";

const NO_ROOM = "The browser could not keep this picture. You can send it, but a reload will lose it. Delete some chats to make room.";

export class Attachments {
  ids = [];
  reading = null; // a promise, while files are being read

  // `report` takes a problem to show, or "" for none. `around` runs each change of the page.
  constructor(list, report, around) {
    Object.assign(this, { list, report, around });
    const hasFiles = ({ dataTransfer }) => dataTransfer.types.includes("Files");
    addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
    addEventListener("drop", (event) => hasFiles(event) && (event.preventDefault(), this.add([...event.dataTransfer.files])));
    addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // Office programs copy a picture of their text along with it.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.add([...files]);
    });
  }

  // One file at a time, so that they stay in their order.
  add(files) {
    this.report("");
    const reading = files.reduce((before, file) => before.then(() => this.#read(file)), Promise.resolve(this.reading));
    this.reading = reading;
    reading.then(() => this.reading === reading && (this.reading = null));
  }

  show(ids) {
    this.ids = ids;
    this.around(() => this.list.replaceChildren(...ids.map((id, at) => this.#thumbnail(id, at))));
  }

  async #read(file) {
    try {
      const { id, isKept } = await keep(file);
      this.show([...this.ids, id]);
      if (!isKept) this.report(NO_ROOM);
    } catch {
      this.report(`${file.name} is no picture that this browser can read. Save it as JPEG or PNG.`);
    }
  }

  #thumbnail(id, at) {
    const image = element("img");
    drawPicture(image, id);
    const onclick = () => (this.show(this.ids.filter((other) => other !== id)), forget([id]));
    return element("li", {}, image, element("button", { onclick, ariaLabel: `Remove picture ${at + 1}` }, "×"));
  }
}
