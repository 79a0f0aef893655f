/** JupyterLab leaves an input box standing when its cell is stopped, and may then refuse to run cells. */

import { CodeCell } from '@jupyterlab/cells';
import { KernelMessage } from '@jupyterlab/services';

import { Link } from './link';

export function removeDeadPrompts(link: Link): void {
  const { content, sessionContext } = link.notebook;
  sessionContext.iopubMessage.connect((_, message) => {
    const hasEnded = KernelMessage.isStatusMsg(message) && message.content.execution_state === 'idle';
    if (!hasEnded || !link.report || message.parent_header.msg_type !== 'execute_request') {
      return;
    }
    for (const cell of content.widgets) {
      const area = cell instanceof CodeCell ? cell.outputArea : null;
      if (area?.future?.msg.header.msg_id !== message.parent_header.msg_id) {
        continue;
      }
      const boxes = area.widgets.filter(widget => widget.hasClass('jp-OutputArea-stdin-item'));
      const hadFocus = boxes.some(box => box.node.contains(document.activeElement));
      boxes.forEach(box => box.dispose());
      if (boxes.length) {
        sessionContext.session?.kernel?.removeInputGuard();
      }
      if (hadFocus) {
        content.activate();
      }
    }
  });
}
